"""Paper-trade through the server, as a live client would.

    python examples/paper_trading.py --out runs/year

trades a year against a simulated broker that fills in part, rejects orders, pays dividends and
takes a withdrawal. The client is down for two days, and each month the policy is trained again from
the last one and swapped in. It ends by checking the account and the rules against the broker's own
statements. To trade live, give `Client` your broker in place of that one.

    masked-trading serve RUN &
    python examples/paper_trading.py bars.csv RUN/test

trades a backtest's bars with a backtest's fills, and so ends on its equity.
"""

import argparse
import itertools
import json
import os
from pathlib import Path

import pandas as pd
import requests
from simulated_broker import Broker, broken_rules

from rllib_masked_trading import Fill, LiveAccount, load_bars, replay_log, train
from rllib_masked_trading.workflows.serve.server import running_server

CASH, WITHDRAWN = 100_000, 0.3  # a share of equity, and more than `max_drawdown`
HISTORY, MONTH = 3000, 21  # trading days
MARKET = "synthetic:planted?volatility=0.01&edge=0.4&persistence=0.8&wicks=bridge"
RULES = {
    "long_only": True,
    "max_leverage": 0.6,
    "lot_size": 1,
    "min_order_value": 500,
    "min_hold_bars": 3,
    "stop_loss": 0.02,
    "cooldown_bars": 2,
    "max_drawdown": 0.2,
}
EXPERIMENT = {
    "data": {"columns": ["signal"], "split": {"validation": 0.1, "test": 0}},
    "account": {"positions": [-0.3, 0, 0.3, 0.6, 1], "fee_bps": 0, "fee_per_share": 0.005},
    "rules": RULES,
}


def connect(url):
    """Returns a function that calls a route: GET without a body, POST with one."""
    session = requests.Session()
    if token := os.environ.get("MASKED_TRADING_TOKEN"):
        session.headers["Authorization"] = f"Bearer {token.strip()}"
    # The server keeps no state, so asking again is always safe.
    retry = requests.adapters.Retry(
        3, backoff_factor=0.2, status_forcelist=(500, 503), allowed_methods=None
    )
    session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))

    def call(route, body=None):
        try:
            method = "POST" if body else "GET"
            response = session.request(method, url + route, json=body, timeout=30)
        except requests.RequestException:
            raise SystemExit(f"no answer from {url}; has `serve` printed its address?") from None
        if not response.ok:
            raise SystemExit(f"{route} answered {response.status_code}: {response.text}")
        return response.json()

    return call


class Client:
    """All that it remembers is in one file, so that a new one goes on where the last stopped."""

    def __init__(self, url, broker, file):
        self.call, self.broker, self.file = connect(url), broker, file
        saved = {"day": 0, "account": None, "memory": {}}
        saved = json.loads(file.read_text()) if file.exists() else saved
        self.day, self.memory = saved["day"], saved["memory"]
        opening = broker.statements[self.day]
        cash = None if saved["account"] else opening.cash
        self.account = LiveAccount(
            self.call("/v1/policy"), opening.bar, saved["account"], cash=cash
        )

    def after_the_close(self):
        for statement in self.broker.statements[self.day + 1 :]:  # several, after an outage
            self.book(statement)
        policy = self.call("/v1/policy")
        bars = self.broker.history()[-policy["lookback"] :]
        # A recurrent policy's memory is of no use after a swap or an outage.
        state = self.memory.get(f"{policy['fingerprint']} {self.day}", "new")
        request = {"bars": bars, "account": self.account.state, "state": state}
        decision = self.call("/v1/act", request)
        order = decision["order"]
        self.memory = {f"{decision['fingerprint']} {self.day + 1}": decision["state"]}
        for warning in decision["warnings"]:
            print(f"{bars[-1]['timestamp']} warning: {warning}")
        if order["side"] != "hold":  # also beside a hold: the rest of an order, or of a stop
            quantity = round(order["quantity"]) * (1 if order["side"] == "buy" else -1)
            self.broker.send(quantity, tag=0 if self.account.exit_due else decision["target"])
        self.broker.rest_stop(self.account.stop_price or order["stop_price"])
        self.save()
        return decision

    def book(self, statement):
        """From its fills and cash flows. The broker's balances are left for the final check."""
        if statement.withdrawn:
            self.account.withdraw(statement.withdrawn)
        fills = []
        for order in statement.orders:
            fills += [Fill(q, price, order.tag, fee, order.stop) for q, price, fee in order.fills]
            if order.stop and not order.fills:  # rejected, so the exit is due
                fills.append(Fill(0, statement.bar["close"], 0, stop=True))
        self.account.update(statement.bar, fills, dividend=statement.dividend)
        self.day += 1

    def save(self):
        saved = {"day": self.day, "account": self.account.state, "memory": self.memory}
        partial = self.file.with_suffix(".partial")
        partial.write_text(json.dumps(saved))
        partial.replace(self.file)


def open_account(days, seed=0):
    bars = load_bars(f"{MARKET}&bars={HISTORY + days}&seed={seed}").drop(columns="symbol")
    bars["timestamp"] = pd.bdate_range(end="2024-12-31", periods=len(bars)).strftime("%Y-%m-%d")
    return Broker(bars.to_dict("records"), HISTORY - 1, CASH, seed)


def train_on_history(broker, out, steps, start_from=None):
    """As `masked-trading train --from`, on the bars that have closed. Returns the run's folder."""
    history = pd.DataFrame(broker.history())
    run, source = (out / f"{kind}-{history['timestamp'].iloc[-1]}" for kind in ("run", "bars"))
    history.to_csv(source := source.with_suffix(".csv"), index=False)
    settings = {"data.source": str(source), "run.steps": steps}
    train(EXPERIMENT, run, overrides=settings, start_from=start_from)
    return run


def trade_days(server, broker, out, days, steps):
    """`server` has the first policy, and logs to `out/log`. Returns whether all is in order."""
    client, worst, withdrawn = Client(server.url, broker, out / "client.json"), 0.0, False
    for day in range(days + 1):
        if day and day < days and day % MONTH == 0:
            run = train_on_history(broker, out, steps, start_from=server.settings.policy)
            server.swap(run)  # as `masked-trading swap`
            print(f"Day {day}: serving {run.name}, {server.policy.fingerprint}", flush=True)
        today = broker.statements[-1]
        if day - days // 3 in (0, 1):
            client = None  # it has crashed
        else:
            client = client or Client(server.url, broker, out / "client.json")
            if client.after_the_close()["fingerprint"] != server.policy.fingerprint:
                raise SystemExit(f"on day {day}, a policy answered that had been swapped out")
            state = client.account.state
            apart = abs(state["quantity"] - today.quantity) * today.bar["close"]
            worst = max(worst, apart, abs(state["cash"] - today.cash))
        amount = round(WITHDRAWN * today.equity, 2)
        if day < days:
            due = day >= days // 2 and not withdrawn and today.cash >= amount
            broker.next_day(withdraw=amount * due)
            withdrawn |= due
    return report(client.account, broker.statements, worst, out)


def report(account, statements, worst, out):
    orders = [(day, order) for day in statements for order in day.orders]
    rejected = sum(not order.filled for _, order in orders)
    in_part = sum(order.filled not in (0, order.quantity) for _, order in orders)
    dividends = sum(a.quantity * b.dividend for a, b in itertools.pairwise(statements))
    print(
        f"{len(orders)} orders in {len(statements) - 1} days: {in_part} filled in part, {rejected} "
        f"rejected, {sum(order.stop for _, order in orders)} stops. Dividends {dividends:,.2f}; "
        f"withdrawn {sum(day.withdrawn for day in statements):,.2f}."
    )
    fills = [(day.bar["timestamp"], *fill) for day, order in orders for fill in order.fills]
    table = pd.DataFrame(fills, columns=["timestamp", "quantity", "price", "fee"])
    table.to_csv(out / "fills.csv", index=False)
    replay = replay_log(out / "log", fills=out / "fills.csv")  # as `masked-trading replay`
    print(replay)
    broken = broken_rules(statements, RULES)
    print(
        f"equity {account.equity:,.2f}; the broker's {statements[-1].equity:,.2f}; never more "
        f"than {worst:.2f} apart. Rules broken: {'; '.join(broken) or 'none'}."
    )
    return worst < 0.005 and not broken and not replay.differences


def trade_a_year(out, days, steps, seed):
    out.mkdir(parents=True)
    broker = open_account(days, seed)
    first = train_on_history(broker, out, steps)
    with running_server(first, port=0, log=out / "log") as server:
        return trade_days(server, broker, out, days, steps // 5)


def trade_on_paper(call, policy, symbol, bars, first, cash):
    """Decide at the close of `bars[first]` and of each later bar. Returns the last equity."""
    account, state = LiveAccount(policy, bars[first], cash=cash, earlier=bars[:first]), None
    for now in range(first, len(bars) - 1):
        window = bars[now + 1 - policy["lookback"] : now + 1]
        request = {"symbol": symbol, "bars": window, "account": account.state, "state": state}
        decision = call("/v1/act", request)
        state = decision["state"]  # a recurrent policy's memory

        bar = bars[now + 1]  # the next bar opens, the order fills, and the bar closes
        fills = account.paper_fills(bar, decision["target"])
        account.update(bar, fills)
        for fill in fills:
            print(f"{bar['timestamp']} {symbol} {fill.quantity:+.6g} at {fill.price:.6g}")
    return account.equity


def follow_backtest(url, source, backtest):
    call = connect(url.rstrip("/"))
    policy = call("/v1/policy")
    frame = load_bars(source, timezone=policy["timezone"], outside_range=policy["outside_range"])
    sent = [name for name in policy["columns"] + policy["optional_columns"] if name in frame]
    ours = theirs = 0.0
    for symbol, steps in pd.read_parquet(backtest / "steps.parquet").groupby("symbol"):
        start, end = steps["timestamp"].iloc[[0, -1]]
        rows = frame.loc[(frame["symbol"] == symbol) & (frame["timestamp"] <= end), sent].dropna()
        if not (rows["timestamp"] == start).any():
            raise SystemExit(f"{source} has no bar of {symbol} at {start}, as the backtest had")
        first = int(rows["timestamp"].searchsorted(start))
        bars = rows.assign(timestamp=rows["timestamp"].map(str)).to_dict("records")
        ours += trade_on_paper(call, policy, symbol, bars, first, steps["equity"].iloc[0])
        theirs += steps["equity"].iloc[-1]
    print(f"equity {ours:,.2f}; the backtest's {theirs:,.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/year"), help="a new folder")
    parser.add_argument("--days", type=int, default=252, help="trading days")
    parser.add_argument("--steps", type=int, default=300_000, help="a fifth of it each month")
    parser.add_argument("--seed", type=int, default=0, help="of the market and the broker")
    parser.add_argument("source", nargs="?", help="the bars that a backtest read")
    parser.add_argument("backtest", nargs="?", type=Path, help="its folder, such as RUN/test")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="its policy's server")
    args = parser.parse_args()

    if args.source:
        if not (args.backtest and (args.backtest / "steps.parquet").exists()):
            parser.error("after the bars, give a folder with a steps.parquet, such as RUN/test")
        follow_backtest(args.url, args.source, args.backtest)
    elif args.out.exists() or args.days < 5:
        parser.error("give --out a new folder, and at least 5 --days")
    elif not trade_a_year(args.out, args.days, args.steps, args.seed):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
