"""Trade a backtest's bars through a running server, one at a time, as a live client would.

    masked-trading serve RUN &
    python examples/paper_trading.py bars.csv RUN/test

It ends on the backtest's equity. To trade live, take bars from your feed, send each decision's
order to your broker, and give `update` the broker's fills in place of `paper_fills`.
"""

import argparse
import os
from pathlib import Path

import pandas as pd
import requests

from rllib_masked_trading import LiveAccount, load_bars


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


def trade(call, policy, symbol, bars, first, cash):
    """Decide at the close of `bars[first]` and of each later bar. Returns the last equity."""
    account, state = LiveAccount(policy, bars[first], cash=cash), None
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="the bars that the backtest read")
    parser.add_argument("backtest", type=Path, help="the backtest's folder, such as RUN/test")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    if not (args.backtest / "steps.parquet").exists():
        parser.error(f"{args.backtest} has no steps.parquet; give a folder such as RUN/test")

    call = connect(args.url.rstrip("/"))
    policy = call("/v1/policy")
    frame = load_bars(
        args.source, timezone=policy["timezone"], outside_range=policy["outside_range"]
    )
    sent = [name for name in policy["columns"] + policy["optional_columns"] if name in frame]
    ours = theirs = 0.0
    for symbol, steps in pd.read_parquet(args.backtest / "steps.parquet").groupby("symbol"):
        start, end = steps["timestamp"].iloc[[0, -1]]
        rows = frame.loc[(frame["symbol"] == symbol) & (frame["timestamp"] <= end), sent].dropna()
        if not (rows["timestamp"] == start).any():
            raise SystemExit(
                f"{args.source} has no bar of {symbol} at {start}, as the backtest had"
            )
        first = int(rows["timestamp"].searchsorted(start))
        bars = rows.assign(timestamp=rows["timestamp"].map(str)).to_dict("records")
        ours += trade(call, policy, symbol, bars, first, steps["equity"].iloc[0])
        theirs += steps["equity"].iloc[-1]
    print(f"equity {ours:,.2f}; the backtest's {theirs:,.2f}")


if __name__ == "__main__":
    main()
