import pickle
from dataclasses import replace

import numpy as np
from numpy.lib.recfunctions import repack_fields

from rllib_masked_trading.market.arrays import Universe
from tests.gpu.books import shares


def of_another_release(records, *lacking):
    names = [name for name in reversed(records.dtype.names) if name not in lacking]
    return repack_fields(records[names])


def test_a_pickled_market_is_restored_by_name_and_a_rule_that_it_lacks_is_off():
    market = shares()
    universe = market.universe._replace(
        names=of_another_release(market.universe.names),
        limits=of_another_release(market.universe.limits, "max_gross"),
    )
    fields = ("tape", "spans", "levels", "rates")
    records = {name: of_another_release(getattr(market, name)) for name in fields}
    terms = of_another_release(market.terms, "max_drawdown")
    stored = pickle.dumps(replace(market, **records, terms=terms, universe=universe))
    assert Universe.__name__.encode() not in stored  # a named tuple is pickled by position

    restored = pickle.loads(stored)
    assert restored.terms["max_drawdown"][0] == restored.universe.limits["max_gross"][0] == np.inf
    for mine, expected in zip(
        (*restored.arrays(), *restored.universe), (*market.arrays(), *market.universe), strict=True
    ):
        assert np.asarray(mine).dtype == np.asarray(expected).dtype
        assert np.array_equal(mine, expected)
