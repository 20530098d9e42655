"""A book's limits hold whatever its names choose, and are traded back after prices pass them."""

import numpy as np
import pytest
from pytest import approx

from rllib_masked_trading import TradingEnv
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim.cpu import Books
from tests.market.panels import FREE, asking, panel, trade


def hedged(**later):
    """Three longs and three shorts at prices that never move, and then these levels."""
    bars = panel(**{name: [100 + i] * 6 for i, name in enumerate("ABCDEF")})
    sides = {name: [0.15 if name in "ABC" else -0.15, None, later.get(name)] for name in "ABCDEF"}
    return asking(bars, **sides)


def test_longs_give_way_when_the_shorts_are_closed():
    traded = trade(hedged(D=0, E=0, F=0), {"max_net": 0.2})
    assert traded.book["net"].tolist() == approx([0, 0, 0, 0.15, 0.15, 0.15])
    assert traded.book["names"].tolist() == [0, 6, 6, 1, 1, 1]
    gave_way = traded.steps[traded.steps["blocked_by"].map(len) > 0]
    assert gave_way["blocked_by"].map(list).tolist() == [["max_net"]] * 2
    assert gave_way[["preferred", "target"]].values.tolist() == [[0.15, 0]] * 2


def test_covering_a_short_does_not_borrow_under_min_cash():
    bars = asking(panel(A=[10] * 4, B=[20] * 4, C=[7] * 4), A=[0.6], B=[0.6], C=[-0.6, 0])
    assert trade(bars, {"min_cash": 0}).book["cash"].tolist() == approx([1e5, 4e4, 4e4, 4e4])


def test_names_that_may_not_leave_are_cut_at_the_same_open():
    bars = panel(A=[10] * 6, B=[20] * 6, C=[7] * 6)
    bars = asking(bars, A=[None, None, 0.3], B=[None, None, 0.1], C=[-0.2, None, None, 0])
    traded = trade(bars, {"max_net": 0.2}, rules={"min_hold_bars": 3})
    assert traded.book["net"].tolist() == approx([0, -0.2, -0.2, 0.2, 0.2, 0.2])
    cuts = traded.trades.query("reason == 'max_net'")
    assert cuts["position"].tolist() == approx([1500, 250])  # half of each


def test_after_a_stop_the_next_open_brings_the_net_back():
    bars = panel(A=[10] * 5, B=[20, 20, (20, 22, 20, 20), 20, 20])
    traded = trade(asking(bars, A=[0.4], B=[-0.4]), {"max_net": 0.1}, rules={"stop_loss": 0.05})
    assert traded.book["net"].tolist() == approx([0, 0, 0.4 / 0.98, 0, 0])


@pytest.mark.parametrize("limit", ["max_gross", "max_net", "max_group", "max_position"])
def test_a_limit_that_prices_pass_is_traded_back_to_it_after_costs(limit):
    bars = panel(A=[100, 100, 100.5, 140, 140], B=[10, 10, 10.05, 14, 14])
    most = 0.5 if limit == "max_position" else 1
    book = {limit: most, "groups": {"A": "all", "B": "all"}}
    traded = trade(asking(bars, A=[-0.5], B=[-0.5]), book, FREE | {"fee_bps": 20})
    # The shorts are 1.005 / 0.995 of the equity on the third day, which is within the tolerance.
    assert traded.book["gross"].tolist() == approx([0, 1, 1.005 / 0.995, 1, 1])
    cuts = traded.trades.query("reason == @limit")
    assert cuts["timestamp"].dt.day.tolist() == [4, 4]
    assert cuts["fee"].tolist() == approx((cuts["quantity"] * cuts["price"] * 0.002).tolist())


def test_a_small_cut_in_lots_takes_one_lot_from_the_largest_and_closes_no_small_position():
    bars = panel(A=[100, 100, 103], B=[100, 100, 103], C=[100, 100, 103])
    bars = asking(bars, A=[-0.1], B=[-0.8], C=[-0.1])
    traded = trade(bars, {"max_gross": 1}, rules={"lot_size": 100})
    assert traded.trades.groupby("symbol")["position"].last().tolist() == [-100, -700, -100]


def test_exits_wait_their_turn_under_max_turnover_and_are_not_forgotten():
    bars = panel(A=[10] * 9, B=[21] * 9, C=[7] * 9)
    asked = {name: [None] * i + [0.3] + [None] * (3 - i) + [0] for i, name in enumerate("ABC")}
    traded = trade(asking(bars, **asked), {"max_turnover": 0.35})
    assert traded.book["names"].tolist() == [0, 1, 2, 3, 3, 2, 1, 0, 0]


def test_a_position_that_outgrew_max_turnover_can_still_be_closed():
    traded = trade(asking(panel(A=[10, 10, 20, 20]), A=[0.3, None, 0]), {"max_turnover": 0.3})
    assert traded.book["names"].tolist() == [0, 1, 1, 0]


def still_market():
    bars = panel(**{f"N{i}": [10 + i] * 60 for i in range(8)})
    data = {"source": bars, "features": [], "window": 1, "split": {"validation": 0, "test": 0}}
    account = FREE | {"positions": [-0.15, 0, 0.15]}
    return {"data": data, "account": account, "book": {"max_net": 0.2}, "episode_length": 0}


def largest_net(books):
    values = (books.accounts["quantity"] * books.bars["close"]).sum(1)
    return np.abs(values / (values + books.accounts["cash"][:, 0])).max()


def test_random_play_in_training_keeps_the_net_and_learns_from_what_it_drew():
    market, rng = build_market(still_market()), np.random.default_rng(0)
    source, out = Books(market, 4, np.random.SeedSequence(0)), market.new_step(4 * 8)
    source.reset(out)
    actions, overruled = np.zeros(4 * 8, np.int64), 0
    for _ in range(50):
        preference = rng.random(out.mask.shape)
        source.choose(preference, False, actions, out.mask)
        assert (actions == np.where(out.mask, preference, -1).argmax(1)).all()
        overruled += (market.levels["value"][actions] != source.state.targets.ravel()).sum()
        source.advance(actions, out.mask, out)
        assert largest_net(source.state) <= 0.2
    assert overruled


def test_so_does_the_gymnasium_env():
    env, rng = TradingEnv(still_market()), np.random.default_rng(0)
    env.reset(seed=0)
    for _ in range(400):
        env.step(rng.choice(np.flatnonzero(env.action_masks())))
        assert largest_net(env._vector._simulator.state) <= 0.2
