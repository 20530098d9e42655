import numpy as np

from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.terms import make_levels, make_terms
from rllib_masked_trading.market.rules.blocking import blocked_by, standing_of
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings

COSTS = [
    {},
    {"fee_bps": 900, "slippage_bps": 900, "fee_fixed": 20},
    {"fee_min": 30, "spread": 20, "impact": 0.1, "sell_tax_bps": 500},
]
RULES = [{}, {"min_hold_bars": 2}, {"min_hold_bars": 2}, {"t_plus_one": True}, {"lot_size": 3}]


def test_a_mask_is_the_same_where_its_orders_are_not_sized():
    rng, skipped = np.random.default_rng(0), 0
    for costs in COSTS:
        for rules in RULES:
            settings = AccountSettings(**costs), RuleSettings(**rules)
            terms, levels = make_terms(*settings, 0.01)[0], make_levels(*settings)
            for _ in range(120):
                account, bar = np.zeros(1, records.ACCOUNT)[0], np.zeros(1, records.BAR)[0]
                bar.close, bar.ends_today, bar.leave = 100, True, rng.choice([0] * 20 + [1, 2, 16])
                bar.can_order, bar.can_buy, bar.can_sell, bar.can_short = rng.random(4) < 0.93
                account.level, account.bars_held = rng.choice(levels["value"]), rng.integers(4)
                account.quantity = account.bought_today = account.level * rng.uniform(1, 50)
                account.cash = 10 ** rng.uniform(0, 5) - 100 * account.quantity  # often near ruin
                account.exit_due = rng.random() < 0.05
                if (standing := standing_of(account, bar, terms)).any_size:
                    sized = standing._replace(any_size=False)
                    skipped += 1
                    for level in levels:
                        given = account, bar, level, level.value != account.level, terms
                        assert blocked_by(*given, standing) == blocked_by(*given, sized)
    assert 200 < skipped < 700
