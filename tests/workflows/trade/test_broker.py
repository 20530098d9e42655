"""Trading through a broker, judged by that broker's own ledger."""

import random

import pandas as pd
import pytest

from rllib_masked_trading import UserError, trade_report
from rllib_masked_trading.live.brokers.interface import Action
from tests.workflows.trade.desk import DAY, Desk, Exchange, at, market, policy_on, trade_days


def check_ledger(days):
    for done, equity, held in days:
        assert done.equity == pytest.approx(equity, rel=1e-12)
        assert done.positions == pytest.approx(held, rel=1e-9)


@pytest.mark.slowest
@pytest.mark.parametrize("stops", [True, False])
def test_the_book_is_the_brokers_through_partial_fills_rejections_and_an_outage(
    bars, tmp_path, stops
):
    policy, equity = policy_on(bars, stop_loss=0.012, take_profit=0.015, min_hold_bars=3)
    exchange = Exchange(tmp_path / "ledger", stops=stops, slippage=0.001)
    exchange.luck = lambda t: random.Random(f"{t.recorded} {t.symbol}").choice([1, 1, 1, 0.4, None])
    desk, times = Desk(policy, bars, tmp_path / "desk", exchange), list(equity.index[:22])
    days = list(trade_days(desk, exchange, bars, times, skipped=times[8:11]))
    check_ledger(days)
    reasons = {order["reason"] for done, *_ in days for order in done.orders}
    assert {"order", "take_profit", "stop_loss"} <= reasons
    assert any("rejected: halted" in note for done, *_ in days for note in done.notes)
    assert {t.stop_price is not None for t, s in exchange.orders if s.filled} == {False, stops}
    assert len({ticket.client_id for ticket, _ in exchange.orders}) == len(exchange.orders)


def test_a_stop_rests_for_each_position_at_its_distance_from_the_price_that_was_paid(
    bars, tmp_path
):
    policy, equity = policy_on(bars, stop_loss=0.2)
    exchange, times = Exchange(tmp_path / "ledger", stops=True), equity.index
    desk = Desk(policy, bars, tmp_path / "desk", exchange)
    exchange.instant = today = at(bars, times[1])
    desk.step(times[0])
    assert desk.step(times[0]).orders == [] and exchange.held
    for symbol, held in exchange.held.items():
        (stop,) = exchange.standing(symbol)
        distance = 0.8 if held > 0 else 1.2
        assert (stop.quantity, stop.stop_price) == pytest.approx(
            (-held, today["open"][symbol] * distance)
        )


@pytest.mark.slow
def test_exits_go_first_and_no_limit_is_broken_when_one_is_rejected(bars, tested, tmp_path):
    exchange = Exchange(tmp_path / "ledger")
    policy, equity = policy_on(bars, book={"max_names": 1})
    desk, times = Desk(policy, bars, tmp_path / "desk", exchange), list(equity.index[:14])
    exchange.luck = lambda ticket: None if ticket.reduces and ticket.recorded.day % 2 else 1
    days = list(trade_days(desk, exchange, bars, times))
    assert max(len(held) for *_, held in days) == 1
    assert any("which did not fill" in note for done, *_ in days for note in done.notes)


@pytest.mark.parametrize("shown_by", ["the broker", "adj_close", "restated history"])
def test_a_split_and_a_dividend_are_no_profit_and_no_difference(shown_by, tmp_path):
    adjusted = market(1, 30)
    policy, equity = policy_on(adjusted, book=None, account={"positions": [0, 0.5]})
    policy.tensors["policy.1.bias"][:] = 0, 100
    policy = type(policy)(policy.manifest, policy.tensors)
    times, prices = list(equity.index[:7]), ["open", "high", "low", "close"]
    factor = lambda time: (2 if time < times[3] else 1) / (0.99 if time < times[5] else 1)  # noqa: E731
    raw = adjusted.copy()
    raw[prices] = raw[prices].mul(raw["timestamp"].map(factor), axis=0)
    paid = 0.01 * at(raw, times[4])["close"]["A"]
    exchange = Exchange(tmp_path / "ledger")
    desk = Desk(policy, raw, tmp_path / "desk", exchange, overrides={"data.jumps": "real"})
    if shown_by == "the broker":
        exchange.events = [Action("A", times[3], split=2), Action("A", times[5], dividend=paid)]
    for time in times:
        exchange.held = {s: q * (2 if time == times[3] else 1) for s, q in exchange.held.items()}
        exchange.money += exchange.held.get("A", 0) * paid * (time == times[5])
        exchange.open_bar(at(raw, time))
        feed = raw.assign(adj_close=adjusted["close"] * factor(time)) if "adj" in shown_by else raw
        if shown_by == "restated history":
            feed = adjusted.assign(**{key: adjusted[key] * factor(time) for key in prices})
        done = desk.step(time, bars=feed)
        check_ledger([(done, exchange.equity(at(raw, time)), exchange.held)])
    assert len(exchange.orders) == 1


def test_no_order_is_sent_in_old_shares_ahead_of_a_split(desk, exchange, times):
    symbol = desk.step(times[0], dry_run=True).orders[0]["symbol"]
    exchange.events = [Action(symbol, times[1], split=0.1)]
    done = desk.step(times[0])
    assert symbol not in [ticket.symbol for ticket, _ in exchange.orders]
    assert f"the order for {symbol} was skipped: a split comes first" in done.notes


@pytest.mark.parametrize("ratio", [0.1, 3])
def test_flatten_after_a_split_sells_the_new_shares(desk, exchange, bars, times, ratio):
    list(trade_days(desk, exchange, bars, times[:2]))
    symbol = max(exchange.held, key=lambda symbol: abs(exchange.held[symbol]))
    exchange.events = [Action(symbol, times[2], split=ratio)]
    exchange.held[symbol] *= ratio
    after, prices = bars.copy(), ["open", "high", "low", "close"]
    after.loc[(bars["symbol"] == symbol) & (bars["timestamp"] >= times[2]), prices] /= ratio
    exchange.instant = at(after, times[2])
    desk.step(times[1], flatten=True)
    assert not any(exchange.held.values()) and desk.step(times[1]).orders == []
    done = desk.step(times[2], bars=after, overrides={"data.jumps": "real"})
    assert (done.positions, done.equity) == ({}, pytest.approx(exchange.money, rel=1e-12))


@pytest.mark.slow
def test_dust_neither_stops_trading_nor_builds_up(desk, exchange, bars, times):
    exchange.tradable = lambda symbol, quantity, price: float(int(quantity))
    fill = exchange.fill

    def in_kind(order, bar):
        fill(order, bar)
        if not order[0].reduces:
            exchange.held[order[0].symbol] *= 0.999
            order[1] = type(order[1])("filled", order[1].filled * 0.999, order[1].price)

    exchange.fill = in_kind
    for done, _, held in trade_days(desk, exchange, bars, times[:14]):
        assert done.positions.keys() == {symbol for symbol, q in held.items() if abs(q) >= 1}
    assert sum(ticket.reduces for ticket, _ in exchange.orders) > 5


def test_a_broker_supplies_the_bars(desk, exchange, tested, bars, times):
    class Supplier(Exchange):
        def bars(self, symbols, start, end):
            rows = bars["symbol"].isin(symbols) & bars["timestamp"].between(start, end, "left")
            return bars[rows]

    supplier = Supplier(exchange.file)
    supplied = Desk(tested[0], None, desk.folder / "other", supplier)
    sent = [
        [done.equity for done, *_ in trade_days(each, broker, bars, times[:5], times[1:3])]
        for each, broker in ((desk, exchange), (supplied, supplier))
    ]
    assert sent[0] == sent[1] and len(set(sent[0])) == 3


def test_the_report_puts_each_cause_of_the_gap_under_its_name(tested, bars, times, tmp_path):
    def gap(name, **terms):
        exchange = Exchange(tmp_path / f"{name}.ledger", **terms)
        desk = Desk(tested[0], bars, tmp_path / name, exchange)
        *_, (done, _, _) = trade_days(desk, exchange, bars, times[:3])
        report = trade_report(tmp_path, desk.folder)
        assert report["backtest_equity"] == pytest.approx(tested[1][times[2]], rel=1e-9)
        assert report["gap"]["total"] == pytest.approx(done.equity - tested[1][times[2]])
        turnover = sum(abs(status.filled) * status.price for _, status in exchange.orders)
        return report["gap"], turnover

    found, turnover = gap("slippage", slippage=0.002)
    assert found["prices"] == pytest.approx(-0.002 * turnover, rel=0.003)
    assert abs(found["total"] - found["prices"]) < 0.05 * abs(found["total"])
    found, turnover = gap("fees", fee_bps=32)
    assert (found["fees"], found["prices"]) == pytest.approx((-0.003 * turnover, 0), rel=0.003)
    found, _ = gap("rejections", luck=lambda ticket: None)
    assert found["prices"] == 0 < found["fees"] and abs(found["missed_fills"]) > 50


def test_files(tested, bars, times, tmp_path):
    desk, fills = Desk(tested[0], bars, tmp_path, "files"), tmp_path / "fills.csv"
    desk.step(times[0])
    orders = pd.read_csv(tmp_path / "orders.csv")
    first, *others = orders.itertuples()
    assert others and set(orders["action"]) == {"new"}
    with pytest.raises(UserError, match=r"has not yet said that .* is filled or cancelled"):
        desk.step(times[1])
    assert list(pd.read_csv(tmp_path / "orders.csv")["action"]).count("new") == len(orders)

    when, price = f"{times[1]:%Y-%m-%d} 14:30", at(bars, times[1])["open"]
    lines = ["Client ID;Timestamp;Qty;Price;Commission", f"{first.client_id};{when};100;50;1"]
    lines += [f"{o.client_id};{when};{o.quantity};{price[o.symbol]};0" for o in others]
    fills.write_text("\r\n".join([*lines, f"{first.client_id};{when};0;;"]), "utf-8-sig")
    (tmp_path / "positions.csv").write_text("symbol,quantity\nGOLD,3\n")
    with pytest.raises(UserError, match=r"position in . differs"):
        desk.step(times[1])
    held = {o.symbol: o.quantity * (o.side == "buy" or -1) for o in others}
    held[first.symbol] = 100 * (first.side == "buy" or -1)
    pd.Series(held | {"GOLD": 3}).rename_axis("Symbol").to_csv(
        tmp_path / "positions.csv", header=["Quantity"]
    )
    done = desk.step(times[1])
    assert (done.positions, done.outside) == (pytest.approx(held), {"GOLD": 3})

    fills.write_text(
        f"{fills.read_text()}\n{first.client_id};{times[1] + DAY:%Y-%m-%d} 09:00;5;50;0"
    )
    with pytest.raises(UserError, match="after that order had ended"):
        desk.step(times[1])


def test_fills_that_a_desk_repeats_reverses_or_drops_are_not_booked(tested, bars, times, tmp_path):
    desk = Desk(tested[0], bars, tmp_path, "files")
    order = next(order for order in desk.step(times[0]).orders if order["side"] == "sell")

    def report(*shares, side="sell", **columns):
        rows = pd.DataFrame({"quantity": shares}) * order["quantity"]
        rows = rows.assign(client_id=order["client_id"], timestamp=times[1], price=50, side=side)
        rows.assign(**columns).to_csv(tmp_path / "fills.csv", index=False)
        return sum(own["filled"] for own in desk.step(times[0]).open_orders) / order["quantity"]

    for shares, side, message in [
        ((1, 1), "sell", "after that order had ended"),
        ((0.6, 0.6), "sell", "were ordered"),
        ((1,), "buy", "on the other side"),
    ]:
        with pytest.raises(UserError, match=message):
            report(*shares, side=side)
    later = [times[1], times[1] + pd.Timedelta(seconds=1)]
    for columns in ({}, {"fill_id": ["", ""]}, {"ExecID": [7, 7], "timestamp": later}):
        with pytest.raises(UserError, match=r"twice.*fill_id"):
            report(0.2, 0.2, **columns)
    for columns in ({"fill_id": ["a", "b"]}, {"timestamp": later}, {"price": [50, 50.01]}):
        assert report(0.2, 0.2, **columns) == pytest.approx(0.4)
    report(0.7)
    report(0.3)  # in a new file
    with pytest.raises(UserError, match=r"had filled .* and now says"):
        report(0.3, 0)
    report(0.7, 0.3)


def test_a_price_in_pence_is_not_booked_until_it_is_corrected(tested, bars, times, tmp_path):
    desk = Desk(tested[0], bars, tmp_path, "files")
    fills = pd.DataFrame(desk.step(times[0]).orders)[["client_id", "quantity", "symbol"]]
    fills = fills.assign(timestamp=times[1], price=fills["symbol"].map(at(bars, times[1])["open"]))
    fills.assign(price=100 * fills["price"]).to_csv(tmp_path / "fills.csv", index=False)
    with pytest.raises(UserError, match="Have the price corrected"):
        desk.step(times[1])
    fills.to_csv(tmp_path / "fills.csv", index=False)
    assert desk.step(times[1]).equity == pytest.approx(tested[1][times[1]], rel=1e-3)
