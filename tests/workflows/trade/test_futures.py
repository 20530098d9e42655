"""Futures and other currencies: orders name their contracts, and positions are rolled."""

import pandas as pd
import pytest

from rllib_masked_trading import UserError, trade_report
from tests.live.books import made
from tests.market.futures import account_of, world
from tests.workflows.trade.desk import Desk, Exchange, at, equity_of, market, policy_on


@pytest.mark.slow
def test_a_book_of_futures_and_foreign_shares_on_paper_is_its_backtest(tmp_path):
    bars, rates = world(4, days=120)
    account = account_of(bars, rates, positions=[-0.25, 0, 0.25], interest_rate=0.03)
    policy, dataset = made(bars, account, {"min_cash": 0.5}, stop_loss=0.03, lot_size=1)
    equity = equity_of(policy, dataset)
    files = {f"account.fx.{name}.source": own["source"] for name, own in account["fx"].items()}
    desk, reasons = Desk(policy, bars, tmp_path, overrides=files, allow_gaps=True), set()
    for time in equity.index:
        done = desk.step(time)
        assert done.equity == pytest.approx(equity[time], rel=1e-9)
        reasons |= {(order["reason"], order["contract"] is None) for order in done.orders}
    assert {("roll", False), ("order", False)} <= reasons


@pytest.fixture
def rolling(tmp_path):
    """Always long, in a future whose third bar is of a contract that is 10 higher."""
    bars = market(1, 30).assign(adj_close=lambda bars: bars["close"] - 60, contract="H")
    times = list(bars["timestamp"][-6:])
    later = bars["timestamp"] >= times[2]
    bars.loc[later, ["open", "high", "low", "close"]] += 10
    bars.loc[later, "contract"] = "M"
    account = {"future": True, "positions": [0, 1], "fee_bps": 0, "slippage_bps": 0}
    policy, _ = policy_on(bars, book=None, account=account, stop_loss=0.5, lot_size=1)
    policy.tensors["policy.1.bias"][:] = 0, 100
    exchange = Exchange(tmp_path / "ledger", stops=True, fee_bps=0)

    def fill(order, bar, fill=exchange.fill):
        above = {"H": 0, "M": 10}
        fill(
            order,
            bar.replace(
                bar["open"], bar["open"] + above[order[0].contract] - above[bar["contract"]]
            ),
        )

    exchange.fill = fill
    desk = Desk(type(policy)(policy.manifest, policy.tensors), bars, tmp_path / "desk", exchange)

    def step(day, **settings):
        exchange.instant = at(bars, times[day + 1])
        return desk.step(times[day], **settings)

    return step, exchange, desk, lambda day: exchange.equity(at(bars, times[day]))


@pytest.mark.parametrize("level", [0, -1])
def test_paper_lists_the_roll_of_a_position_that_ends_on_the_roll_bar(tmp_path, level):
    bars = market(1, 30).assign(adj_close=lambda bars: bars["close"] - 60, contract="H")
    times = list(bars["timestamp"][-6:])
    bars.loc[bars["timestamp"] >= times[2], "contract"] = "M"
    account = {"future": True, "positions": [-1, 0, 1]}
    policy, _ = policy_on(bars, book=None, account=account, lot_size=1)
    steps = []
    for time, wanted in zip(times, [1, level, level, level], strict=False):
        policy.tensors["policy.1.bias"][:] = [100 * (each == wanted) for each in (-1, 0, 1)]
        steps.append(Desk(type(policy)(policy.manifest, policy.tensors), bars, tmp_path).step(time))
    held, listed = steps[1].positions["A"], [order for step in steps for order in step.orders]
    rolls = [(o["side"], o["contract"], o["quantity"]) for o in listed if o["reason"] == "roll"]
    assert rolls == [("sell", "H", held), ("buy", "M", held)]


def by_contract(exchange):
    fills = pd.DataFrame([(ticket.contract, status.filled) for ticket, status in exchange.orders])
    return {name: held for name, held in fills.groupby(0)[1].sum().items() if held}


def test_a_position_is_rolled_with_its_stop(rolling):
    step, exchange, desk, equity = rolling
    held = step(0).orders[0]["quantity"]
    step(1)
    sent = [(o["reason"], o["side"], o["contract"]) for o in step(2).orders]
    assert sent == [("roll", "sell", "H"), ("roll", "buy", "M"), ("stop_loss", "sell", "M")]
    done = step(3)
    assert (done.orders, done.equity) == ([], pytest.approx(equity(3), rel=1e-12))
    assert by_contract(exchange) == {"M": held} and len(exchange.standing("A")) == 1
    assert trade_report(desk.folder, desk.folder)["gap"]["prices"] == pytest.approx(0)


def test_flatten_closes_the_contract_that_is_held(rolling):
    step, exchange, _, equity = rolling
    step(0), step(1), step(2, flatten=True)
    assert by_contract(exchange) == {} and step(3).equity == pytest.approx(equity(3), rel=1e-12)


def test_half_a_roll_stops_trading_until_it_is_accepted(rolling):
    step, exchange, *_ = rolling
    step(0), step(1)
    exchange.luck = lambda ticket: 1 if ticket.reduces else None
    step(2)
    with pytest.raises(UserError, match=r"the roll of .* and 0 of M.*--accept-positions"):
        step(3)
    exchange.luck = lambda ticket: 1
    assert step(3, accept_positions=True).positions == {} and by_contract(exchange).keys() == {"M"}


def test_bars_that_name_no_symbol_keep_their_contracts_terms(tmp_path):
    bars = market(1, 30).assign(adj_close=lambda bars: bars["close"] - 60, contract="H")
    account = {"positions": [-1, 1, 0], "by_symbol": {"A": {"future": True, "multiplier": 1000}}}
    policy, equity = policy_on(bars, book=None, account=account)
    bars.drop(columns="symbol").to_parquet(file := tmp_path / "live.parquet")

    def step(state, **settings):
        done = Desk(policy, file, tmp_path / state, **settings).step(equity.index[0])
        return [(order["symbol"], order["quantity"]) for order in done.orders]

    contracts = 100_000 / 1000 / at(bars, equity.index[0])["close"]["A"]
    named = step("named", broker="files", symbols=["A"])
    assert step("paper") == named == [("A", pytest.approx(contracts, rel=1e-3))]
    with pytest.raises(UserError, match=r"knows none called 'live'.*--symbols"):
        step("unnamed", broker="files")
