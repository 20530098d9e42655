"""A market that RLlib's checkpoints hold, in records of earlier layouts."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_masked_trading.market import arrays
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.records import BAR, TERMS, fields_of, filled
from rllib_masked_trading.market.kernel.terms import make_terms
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.market.universe import make_limits

# RLlib's checkpoints of the first release hold this by position, as `market.book.Universe`.
Universe = namedtuple("Universe", "times names group caps limits wait session", defaults=[0])


def restore_market(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled Market, in today's records. A rule that they lack is off, and
    any other field is 0."""
    terms, universe = _upgrade_terms(stored["terms"]), stored.get("universe")
    if universe:
        parts = universe._asdict() if isinstance(universe, Universe) else universe
        off = make_limits(BookSettings(), AccountSettings())
        universe = arrays.Universe(**parts)._replace(
            names=_upgrade(parts["names"], records.SPAN),
            limits=filled(off, fields_of(parts["limits"])),
        )
    outlook = stored.get("outlook", np.zeros(0, records.OUTLOOK))
    return dict(stored) | {
        "tape": _upgrade_tape(stored["tape"]),
        "spans": _upgrade(stored["spans"], records.SPAN),
        "levels": _upgrade(stored["levels"], records.LEVEL),
        "terms": terms,
        "rates": _upgrade_rates(stored.get("rates", records.no_rates()), terms),
        "universe": universe,
        "returns": stored.get("returns", records.no_returns()),
        "outlook": _upgrade(outlook, records.OUTLOOK, scale=1),
        "values": stored.get("values", np.zeros((0, 2, 0))),
    }


def _upgrade(array: np.ndarray, dtype: np.dtype, **missing: Any) -> np.ndarray:
    if array.dtype == dtype:
        return array
    return filled(np.zeros(len(array), dtype), missing | fields_of(array))


def _upgrade_tape(tape: np.ndarray) -> np.ndarray:
    if tape.dtype == BAR:
        return tape
    fields = dict.fromkeys(("has_open", "has_high", "has_low"), np.ones(1, bool)) | fields_of(tape)
    if "in_hours" in fields:
        fields["can_trade"] = tape["in_hours"]
    if "order_day" in fields:
        fields["ends_today"] = tape["order_day"] == tape["day"]
    return filled(np.zeros(len(tape), BAR), fields)


def _upgrade_terms(terms: np.ndarray) -> np.ndarray:
    if terms.dtype == TERMS:
        return terms
    first = {"short_rate": terms["borrow_rate"], "least_equity": terms["fee_fixed"]}
    off = make_terms(AccountSettings(), RuleSettings(limit_tolerance=None), 1.0)
    return filled(off.repeat(len(terms)), first | fields_of(terms))


def _upgrade_rates(rates: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """A rate that they lack is the symbol's own, on every bar."""
    if rates.dtype == records.RATES:
        return rates
    fields = fields_of(terms[rates["terms"]]) | fields_of(rates)
    return records.read_only(filled(np.zeros(len(rates), records.RATES), fields))
