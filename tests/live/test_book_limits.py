"""A live book keeps its limits after prices move, and whichever orders its broker fills."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from rllib_masked_trading import Fill, LiveBook
from tests.live.books import LEVELS, made, records
from tests.market.panels import FREE, panel

PRICES = {"A": 10, "B": 20, "C": 50, "D": 40}


class Desk:
    """Still prices, and a policy that wants each name's `wish` as its level."""

    def __init__(self, limits, **held):
        self.bars = panel(**{name: [price] * 12 for name, price in PRICES.items()})
        self.policy = made(self.bars, FREE | {"positions": LEVELS}, limits, [])[0]
        self.policy.scorer = SimpleNamespace(values=self.values, state_size=0, temperature=1.0)
        self.live = LiveBook(self.policy, self.day(0))
        fills = {name: [Fill(w * 1e5 / PRICES[name], PRICES[name], w)] for name, w in held.items()}
        self.live.update(self.day(1), held, fills)

    def values(self, *_):
        return -np.abs(np.subtract.outer(self.wish, LEVELS))

    def day(self, number, **prices):
        bars = {b["symbol"]: b for b in records(self.bars.groupby("symbol").nth(number))}
        moved = {s: dict.fromkeys(("open", "high", "low", "close"), p) for s, p in prices.items()}
        return {symbol: bar | moved.get(symbol, {}) for symbol, bar in bars.items()}

    def ask(self, day, **wish):
        self.wish = [wish.get(name, 0) for name in PRICES]
        past = self.day(0)
        return self.policy.act_book({s: [past[s], bar] for s, bar in day.items()}, self.live.state)

    def held(self):
        return {name: own["quantity"] for name, own in self.live.state["names"].items()}


def test_a_hold_orders_the_cut_that_the_backtest_makes_and_then_owes_nothing():
    desk = Desk({"max_gross": 0.5}, A=-0.25, B=-0.25)
    risen, following = (desk.day(number, A=12, B=24) for number in (2, 3))
    desk.live.update(risen, {})
    answer = desk.ask(risen, A=-0.25, B=-0.25)
    # The shorts are 60,000 of an equity of 90,000, so a quarter of each is covered.
    assert answer.batches == [pytest.approx({"A": 625, "B": 312.5})]
    assert (answer.targets["A"], answer.decisions["A"].order.signed) == pytest.approx((-0.25, 625))
    desk.live.update(following, answer.targets, desk.live.paper_fills(following, answer.targets))
    assert desk.held() == pytest.approx({"A": -1875, "B": -937.5})
    assert desk.live.state["names"]["A"]["bars_held"] == 3
    assert desk.ask(following, A=-0.25, B=-0.25).batches == []


@pytest.mark.parametrize(
    ("limits", "held", "wish"),
    [
        ({"max_names": 2}, {"A": 0.25, "B": 0.25}, {"C": 0.25, "D": 0.25}),
        ({"max_gross": 0.75}, {"A": 0.25, "B": -0.25}, {"C": 0.25, "D": -0.25}),
        ({"max_net": 0.25}, {"A": 0.25, "B": -0.25}, {"A": -0.25, "B": 0.25, "C": 0.25}),
    ],
    ids=str,
)
def test_no_limit_is_broken_whichever_orders_of_a_batch_fill(limits, held, wish):
    desk = Desk(limits, **held)
    answer, weights = desk.ask(desk.day(1), **wish), dict.fromkeys(PRICES, 0) | held
    for batch in answer.batches:
        for filled in itertools.product((0, 0.5, 1), repeat=len(batch)):
            moved = {s: f * batch[s] * PRICES[s] / 1e5 for s, f in zip(batch, filled, strict=True)}
            now = np.array([own + moved.get(name, 0) for name, own in weights.items()]).round(9)
            used = {"max_names": (now != 0).sum(), "max_gross": abs(now).sum()}
            used["max_net"] = abs(now.sum())
            assert all(used[name] <= most + 1e-6 for name, most in limits.items())
        weights = dict(zip(PRICES, now, strict=True))
    assert weights == pytest.approx(dict.fromkeys(PRICES, 0) | wish)


@pytest.mark.parametrize("limits", [{"max_names": 1}, {"max_gross": 0.25}], ids=str)
def test_an_entry_that_was_filled_without_its_exit_is_traded_back(limits):
    desk = Desk(limits, A=0.25)
    desk.live.update(desk.day(2), {"A": 0, "B": 0.25}, {"B": [Fill(1250, 20, 0.25)]})
    answer = desk.ask(desk.day(2), A=0.25, B=0.25)
    left = [(q + answer.decisions[s].order.signed) * PRICES[s] for s, q in desk.held().items()]
    assert sum(left) == pytest.approx(25_000)
    assert np.count_nonzero(left) <= limits.get("max_names", 2)
