"""A live account beside a broker that fills in part, rejects orders, and moves cash and shares."""

import json
from decimal import Decimal

import numpy as np
import pytest

from rllib_masked_trading import Fill, LiveAccount, LiveBook, UserError
from tests.serving import fixed_policy, hourly, whole_bars

FREE = {"fee_bps": 0, "slippage_bps": 0, "cash": 10_000, "borrow_rate": 0}
LEVELS = [-1, -0.5, 0, 0.5, 1]


class Desk:
    """One account, restarted from JSON at every bar, whose policy can be made to want a level."""

    def __init__(self, account=None, tolerance=None, **rules):
        self.policy = fixed_policy([0] * 5, account=FREE | (account or {}), rules=rules)
        self.closes = [100, 100]
        self.account = LiveAccount(self.policy, self.bars[-1], tolerance=tolerance)

    @property
    def bars(self):
        return whole_bars(*self.closes)

    def order(self, wanted, **last_bar):
        self.policy.scorer.weights[-5:] = [10 * (level == wanted) for level in LEVELS]
        made = self.policy.act([self.bars[-2], self.bars[-1] | last_bar], self.account.state)
        return made.order.quantity * (-1 if made.order.side == "sell" else 1)

    def fill(self, *fills, close=100, **keywords):
        self.closes.append(close)
        self.account.update(self.bars[-1], fills, **keywords)
        saved = json.loads(json.dumps(self.account.state))
        self.account = LiveAccount(self.policy, self.bars[-1], saved)

    def has(self, *names):
        return pytest.approx(tuple(self.account.state.get(name) for name in names))


def test_the_rest_of_an_order_is_ordered_until_only_dust_is_left():
    desk = Desk(min_hold_bars=5)
    desk.fill(Fill(10, 100, 1))
    assert (desk.account.owed, desk.order(1)) == (90, 90)
    desk.fill()  # rejected
    assert desk.order(1) == 90
    desk.fill(Fill(88, 100, 1))
    assert desk.order(1) == 2
    desk.fill(Fill(1.5, 100, 1))
    assert (desk.account.owed, desk.order(1)) == (0, 0)
    assert desk.has("bars_held", "trades_today", "owed") == (4, 3, None)


@pytest.mark.parametrize(("tolerance", "rest"), [(0, 0.5), (None, 0), (0.2, 0)])
def test_the_tolerance_is_the_users_and_survives_a_restart(tolerance, rest):
    desk = Desk(tolerance=tolerance)
    desk.fill()
    desk.fill(Fill(85 if tolerance else 99.5, 100, 1))
    assert desk.order(1) == pytest.approx(rest)


def test_the_rest_is_sized_again_so_that_it_never_overdraws_or_turns_round():
    desk = Desk()
    desk.fill(Fill(10, 100, 1), close=120)
    assert desk.order(1) == pytest.approx(9000 / 120)
    desk = Desk()
    desk.fill(Fill(45, 100, 0.5), close=150)  # now worth more than half
    assert (desk.account.owed, desk.order(0.5)) == (0, 0)


@pytest.mark.parametrize("quantity", [50, 10_000 / 2 / 110])
def test_an_order_is_whole_whether_it_was_sized_at_the_close_or_after_a_gap(quantity):
    for gap, size in ((110, quantity), (90, 50)):
        desk = Desk()
        desk.fill(Fill(size, gap, 0.5), close=gap)
        assert desk.order(0.5) == 0


@pytest.mark.parametrize("number", [Decimal, np.float32])
def test_a_brokers_own_kind_of_number_counts_as_a_float_does(number):
    def state(n):
        desk = Desk()
        desk.fill(Fill(n(33), n(100), 1, n(1)), cash=n(6698))
        desk.account.deposit(n(7))
        desk.fill(close=66, split=n(1.5), dividend=n(0.5), cash_in_lieu=n(33))
        desk.account.reconcile(n(50), n(6700))
        return desk.account.state

    assert state(number) == state(float)


@pytest.mark.parametrize("target", [0, -1])
def test_a_sale_that_lacks_its_sign_is_refused_and_a_rejection_needs_no_price(target):
    desk = Desk()
    desk.fill(Fill(100, 100, 1))
    desk.fill(Fill(0, 0, target))
    with pytest.raises(UserError, match="a sale a negative one"):
        desk.fill(Fill(100, 100, target))
    assert desk.has("quantity", "cash") == (100, 0)


def test_contracts_are_owed_in_whole_lots():
    desk = Desk({"multiplier": 5}, lot_size=3)
    desk.fill(Fill(6, 100, 1))
    assert (desk.account.owed, desk.order(1)) == (12, 12)
    desk.fill(Fill(12, 100, 1))
    assert desk.order(1) == 0


def test_the_policys_latest_target_wins():
    desk = Desk()
    desk.fill(Fill(10, 100, 1))
    assert [desk.order(level) for level in LEVELS] == [-110, -60, -10, 40, 90]
    desk.fill(Fill(40, 100, 0.5))
    assert desk.order(0.5) == 0


@pytest.mark.parametrize("target", [0, -1])
def test_an_unfinished_exit_or_flip_is_not_locked_in_and_can_be_taken_back(target):
    desk = Desk(min_hold_bars=2)
    desk.fill(Fill(100, 100, 1))
    desk.fill()
    desk.fill(Fill(-30, 100, target))
    assert desk.account.owed == desk.order(target) == 100 * target - 70
    assert desk.order(1) == 30
    desk.fill(Fill(30, 100, 1))
    assert desk.has("bars_held", "owed") == (1, None)


def test_a_flip_that_has_crossed_zero_is_at_its_level_and_owes_the_rest():
    desk = Desk(min_hold_bars=1)
    desk.fill(Fill(100, 100, 1))
    desk.fill(Fill(-120, 100, -1))
    assert desk.has("level", "owed") == (-1, -80)
    assert (desk.order(-1), desk.order(-1, can_short=0)) == (-80, 0)


def test_a_rejected_change_of_level_leaves_the_level():
    desk = Desk()
    desk.fill(Fill(50, 100, 0.5))
    desk.fill(Fill(0, 100, 1))
    assert desk.has("level", "trades_today") == (0.5, 1)
    assert (desk.order(1), desk.order(0.5)) == (50, 0)


@pytest.mark.parametrize("sold", [0, 4])
def test_a_stop_that_is_not_filled_whole_is_due_and_ends_what_was_owed(sold):
    desk = Desk(trailing_stop=0.05, cooldown_bars=2, min_hold_bars=9)
    desk.fill(Fill(10, 100, 1))
    desk.fill(Fill(-sold, 95, 0, stop=True), close=99)
    assert desk.account.exit_due == "trailing_stop"
    assert desk.account.owed == desk.order(1) == sold - 10
    desk.fill(Fill(sold - 10, 99, 1))
    assert desk.has("quantity", "cooldown", "owed") == (0, 2, None)
    assert desk.order(1) == 0


def test_so_is_an_exit_at_the_holding_limit():
    desk = Desk(max_hold_bars=2)
    desk.fill(Fill(100, 100, 1))
    desk.fill(Fill(-60, 100, 0))
    assert (desk.account.exit_due, desk.order(1)) == ("max_hold_bars", -40)


def not_after_a_fall(account, bar, positions):
    return (positions <= 0) | (bar["close"] >= 100)[:, None]


@pytest.mark.filterwarnings("ignore:rules.mask_function forbids")
@pytest.mark.parametrize(
    "rules",
    [
        *({"max_trades_per_day": 1}, {"daily_loss_limit": 0.01}, {"max_drawdown": 0.01}),
        *({"min_order_value": 6000}, {"max_volume_share": 1}),
        {"mask_function": f"{__name__}:not_after_a_fall"},
        {"trading_hours": ["00:00", "03:00"]},
    ],
    ids=lambda rules: next(iter(rules)),
)
def test_the_rest_waits_while_a_rule_forbids_adding(rules):
    for desk, rest in ((Desk(), 5000 / 90), (Desk(**rules), 0)):
        desk.fill(Fill(50, 100, 1), close=90)
        assert desk.order(1) == pytest.approx(rest)


def test_the_paper_broker_fills_the_rest_too():
    desk = Desk()
    desk.fill(Fill(10, 100, 1))
    (rest,) = desk.account.paper_fills(hourly(100, 100, 100, 90)[-1], 1)
    assert (rest.quantity, rest.price, rest.target) == pytest.approx((100, 90, 1))


def test_cash_flows_are_no_profit_or_loss():
    desk = Desk(max_drawdown=0.1, daily_loss_limit=0.1)
    desk.fill(Fill(50, 100, 0.5), close=90)
    desk.account.withdraw(4750)
    desk.fill(close=90, cash=250)
    assert desk.has("max_drawdown", "day_loss", "peak_equity") == (0.05, 0.05, 5000)
    assert desk.order(-1) < 0
    desk.account.deposit(4750 * 3)
    desk.fill(close=90)
    assert desk.has("cash", "peak_equity", "day_start_equity") == (14_500, 20_000, 20_000)


def test_a_split_and_a_dividend_move_the_shares_the_cash_and_the_stops_but_not_the_equity():
    desk = Desk(stop_loss=0.1, take_profit=0.2, t_plus_one=True)
    desk.fill(Fill(25, 100, 0.5))
    desk.fill(close=98, dividend=2)
    assert desk.has("cash", "max_drawdown") == (7550, 0)
    assert desk.account.stop_price == pytest.approx(88.2)
    desk.fill(close=98 / 1.5, split=1.5, cash_in_lieu=33)
    assert desk.has("quantity", "bought_today", "cash", "exit_due") == (37, 37, 7583, 0)
    assert desk.account.target_price == pytest.approx(78.4)
    assert desk.order(0.5) == pytest.approx(desk.account.equity / 2 / (98 / 1.5) - 37)


def test_a_short_pays_the_dividend_and_a_reverse_split_can_pay_out_all():
    desk = Desk()
    desk.fill(Fill(-5, 100, -0.5))
    desk.fill(close=99, dividend=1)
    assert desk.has("cash", "max_drawdown") == (10_495, 0)
    desk.fill(close=990, split=0.1, cash_in_lieu=-496)
    assert desk.has("quantity", "level", "cash", "owed") == (0, 0, 9999, None)


def test_the_brokers_position_replaces_the_accounts():
    desk = Desk(min_hold_bars=3)
    assert desk.account.reconcile(0, 10_000) == (0, 0)
    assert desk.account.reconcile(45) == (45, -4500)
    assert desk.has("level", "entry_price", "owed", "bars_held") == (0.5, 100, 5, 1)
    desk.fill(Fill(5, 100, 0.5))
    assert desk.account.reconcile(30, 6990) == (-20, 1990)
    assert desk.has("max_drawdown", "bars_held") == (0.001, 2)
    assert desk.order(0.5) == pytest.approx(19.95)
    desk.account.reconcile(0)
    desk.fill()
    assert desk.has("level", "cash", "owed") == (0, 9990, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda account, _: account.withdraw(10_000), "would leave nothing"),
        (lambda account, _: account.deposit(-1), "use deposit or withdraw"),
        (lambda account, _: account.deposit(np.nan), "finite"),
        (lambda account, _: account.reconcile("5"), "finite"),
        (lambda account, _: account.reconcile(-5), "short, and no level"),
        (lambda account, bar: account.update(bar, split=0), "new shares for one old"),
        (lambda account, bar: account.update(bar, dividend=500), "for one share"),
        (lambda account, bar: account.update(bar, cash_in_lieu=5), "give `split` too"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, message):
    first, second = hourly(100, 100)
    account = LiveAccount(fixed_policy([0, 0], account=FREE | {"positions": [0, 1]}), first)
    before = account.state
    with pytest.raises(UserError, match=message):
        call(account, second)
    assert account.state == before


class BookDesk:
    """Two names, whose policy always wants level 0.5."""

    def __init__(self, **book):
        self.policy = fixed_policy([0, 9], account=FREE | {"positions": [0, 0.5]}, book=book)
        self.closes = {"A": [100, 100], "B": [50, 50]}
        self.book = LiveBook(self.policy, self.latest, tolerance=0.02)

    @property
    def latest(self):
        return {symbol: hourly(*closes)[-1] for symbol, closes in self.closes.items()}

    def orders(self):
        made = self.policy.act_book(
            {s: hourly(*c) for s, c in self.closes.items()}, self.book.state
        )
        return pytest.approx({s: one.order.quantity for s, one in made.decisions.items()})

    def fill(self, prices=(100, 50), split=None, **quantities):
        for closes, price in zip(self.closes.values(), prices, strict=True):
            closes.append(price)
        fills = {s: [Fill(q, self.closes[s][-1], 0.5)] for s, q in quantities.items()}
        self.book.update(self.latest, {"A": 0.5, "B": 0.5}, fills, split=split)
        self.book = LiveBook(self.policy, self.latest, json.loads(json.dumps(self.book.state)))


def test_a_book_orders_what_it_is_owed_as_far_as_its_limits_have_room():
    desk, tight = BookDesk(), BookDesk(max_gross=0.7)
    for each in (desk, tight):
        each.fill(A=5, B=10)
    assert desk.orders() == {"A": 45, "B": 90}
    assert tight.orders() == {"A": 45, "B": 0}
    desk.fill(A=44.2, B=40)
    assert (desk.book["A"].owed, desk.book["B"].owed) == (0, 50)
    assert desk.book.state["tolerance"] == 0.02


def test_a_book_takes_flows_splits_and_the_brokers_positions():
    desk = BookDesk()
    desk.fill(A=50, B=50)
    desk.book.withdraw(2000)
    desk.fill((50, 50), split={"A": 2})
    assert (desk.book.equity, desk.book.state["max_drawdown"]) == (8000, 0)
    assert desk.orders() == {"A": 0, "B": 30}
    assert desk.book.reconcile({"A": 100}) == ({"B": -50}, 2500)
    assert desk.book.reconcile({"A": 100, "B": 80}, -1080) == ({"B": 80}, -4080)
    state = desk.book.state
    assert (state["max_drawdown"], state["names"]["B"]["level"]) == pytest.approx((0.01, 0.5))
    assert "waiting" not in state["names"]["B"]
    with pytest.raises(UserError, match="'C', of which"):
        desk.book.reconcile({"C": 1})
    with pytest.raises(UserError, match="with that name's next bar"):
        desk.fill(split={"C": 2})
