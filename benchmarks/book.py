"""A book: how near its optimum it learns, what it costs, and a walk-forward on real names.

python -m benchmarks.book optimum | cost | memory | serve | peer | walk FOLDER_OF_DAILY_BARS

`serve` times a decision from a parsed JSON body and from one DataFrame. In `peer`, bt sizes the
orders itself where there are no costs; with a fee it is given our shares, since it sizes before
costs. `walk` starts in 1990, with default features and costs, 20,000 steps a fold and no tuning.
"""

import resource
import sys
import tempfile
from contextlib import ExitStack, closing

import numpy as np
import pandas as pd

from benchmarks import walk_forward as walks
from benchmarks.common import rates, table
from rllib_masked_trading import Experiment, LiveBook, backtest, load_bars, train, walk_forward
from rllib_masked_trading.data.synthetic import expected_gain, optimal_book
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.algorithm import Training
from tests.policies import random_policy

FREE = {"fee_bps": 0, "slippage_bps": 0}
SEEDS = (0, 1, 2)
SIZES = ((20, 4, 300_000), (100, 10, 60_000))  # names, places and steps


def panel(names, slots, options="", account=None, **run):
    return Experiment(
        data={"source": f"synthetic:panel?symbols={names}{options}"},
        account={"positions": [-1 / slots, 0, 1 / slots]} | (account or {}),
        book={"max_names": slots},
        run=run,
    )


def share(names, slots, steps, seed):
    """Expected gain over the test period, over that of the best book."""
    experiment = panel(names, slots, f"&seed={seed}", FREE, steps=steps, seed=seed)
    source, positions = experiment.data.source, experiment.account.positions
    with tempfile.TemporaryDirectory() as folder:
        assert train(experiment, folder).summary["illegal_actions"] == 0
        made = pd.read_parquet(f"{folder}/test/steps.parquet").merge(
            load_bars(source), on=["timestamp", "symbol"]
        )
    signals, chosen = (made[name].to_numpy().reshape(names, -1) for name in ("signal", "target"))
    best = optimal_book(signals, positions, slots, source)
    mine, most = (expected_gain(signals.ravel(), x.ravel(), 0, source) for x in (chosen, best))
    return f"{mine / most:.1%}"


def optimum():
    with ray_session():
        rows = ((*size, *(share(*size, s) for s in SEEDS)) for size in SIZES)
        table(("names", "places", "steps", *(f"seed {seed}" for seed in SEEDS)), rows)


def cost():
    """Seconds for a name's step, over those of an account of its own on the same bars."""

    def stepping(training, names):
        def run():
            before = training.steps
            training.advance(before + 200_000 // names)
            return (training.steps - before) * names

        return run

    small, large = panel(20, 4, steps=10**9), panel(500, 50, "&bars=2520", steps=10**9)
    limits = {"book.max_gross": 1.1, "book.max_net": 0.6, "book.max_position": 0.4}
    sides = {
        "accounts": (small.with_overrides({"book": None}), 1),
        "20 names": (small, 20),
        "20 names, four limits": (small.with_overrides(limits), 20),
        "500 names": (large, 500),
    }
    with ray_session(), ExitStack() as stack:
        runs = {
            name: stepping(stack.enter_context(closing(Training(MarketTask.load(one)))), names)
            for name, (one, names) in sides.items()
        }
        measured = rates(runs, 20)
    rows = ((k, f"{v:,.0f}", f"{measured['accounts'] / v:.2f}×") for k, v in measured.items())
    table(("", "name-steps a second", "cost"), rows)


def memory():
    experiment = panel(500, 50, "&bars=2520&interval=1d&volatility=0.01", steps=5000)
    with tempfile.TemporaryDirectory() as folder:
        train(experiment, folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"500 names, 2,520 daily bars, through to the report: {peak:.2f} GiB in the driver")


def serve():
    """A decision for 500 names, 50 of them held, from the parsed body to the answer."""
    experiment = panel(500, 50, "&bars=200&interval=1d&volatility=0.01")
    policy, _ = random_policy(experiment.model_dump(include={"data", "account", "book"}))
    frame = load_bars(experiment.data.source).groupby("symbol").tail(policy.lookback + 1)
    rows = {s: t.astype({"timestamp": str}).to_dict("records") for s, t in frame.groupby("symbol")}
    live = LiveBook(policy, {symbol: bars[-2] for symbol, bars in rows.items()})
    now, targets = {s: bars[-1] for s, bars in rows.items()}, dict.fromkeys(list(rows)[:50], 0.02)
    live.update(now, targets, live.paper_fills(now, targets))
    columns = {symbol: pd.DataFrame(bars).to_dict("list") for symbol, bars in rows.items()}
    forms, book = {"lists of bars": rows, "columns": columns, "one DataFrame": frame}, live.state
    runs = {name: lambda b=bars: bool(policy.act_book(b, book)) for name, bars in forms.items()}
    table(("bars sent as", "ms"), ((k, f"{1000 / v:.0f}") for k, v in rates(runs, 15).items()))


def peer():
    """Beside bt, which fills at closes and sizes before costs. So it sizes the free book itself,
    and is given our shares where there are fees."""
    import bt

    bars = load_bars("synthetic:panel?symbols=8&bars=500&interval=1d&volatility=0.01")
    bars = bars[["timestamp", "symbol", "close"]]
    closes = bars.pivot(index="timestamp", columns="symbol", values="close").tz_localize(None)
    levels = np.array([-0.2, -0.1, 0, 0.1, 0.2])
    # Never the same level twice running, since that is a hold here and an order there.
    asked = levels[np.random.default_rng(0).integers(1, 5, closes.shape).cumsum(0) % 5]
    targets = bars.assign(target=asked.T.ravel()).drop(columns="close")
    rows = []
    for fee in (0, 10):
        account = {"positions": levels.tolist(), "fee_bps": fee, "slippage_bps": 0}
        with tempfile.NamedTemporaryFile(suffix=".parquet") as file:
            targets.to_parquet(file.name)
            experiment = Experiment(data={"source": bars}, account=account, book={})
            ours = backtest(experiment, targets=file.name)
        weights = pd.DataFrame(asked, closes.index, closes.columns).shift().iloc[1:]
        algos = [bt.algos.WeighTarget(weights), bt.algos.Rebalance()]
        orders = ours.trades.query("filled").rename(columns={"symbol": "Security"})
        orders["Date"] = orders["timestamp"].dt.tz_localize(None)
        theirs = bt.Backtest(
            bt.Strategy(
                "book",
                [bt.algos.ReplayTransactions("orders")] if fee else algos,
                [bt.Security(name) for name in closes],
            ),
            closes,
            initial_capital=100_000,
            commissions=lambda quantity, price, fee=fee: abs(quantity) * price * fee / 1e4,
            integer_positions=False,
            additional_data={
                "orders": orders.set_index(["Date", "Security"]).sort_index(),
                "bidoffer": closes * 0,
            },
        )
        theirs.run()
        equity = ours.steps.groupby("timestamp")["equity"].first().to_numpy()
        error = np.abs(theirs.strategy.values[closes.index] / equity - 1).max()
        rows.append((fee, len(orders), f"{error:.1e}"))
    table(("fee, basis points", "fills", "largest relative difference in equity"), rows)


def walk(folder):
    experiment = Experiment(
        data={"source": folder, "start": "1990-01-01"},
        account={"positions": [0, 0.1]},
        book={"max_names": 10},
        run={"steps": 20_000},
    )
    with tempfile.TemporaryDirectory() as out, ray_session():
        summary = walk_forward(experiment, out=out).summary
    header = ["bars", "trader", "return", "Sharpe", "max drawdown", "trades"]
    table(header, walks.rows(f"{summary['first'][:10]} to {summary['last'][:10]}", summary))
    print(summary["verdict"], summary["reason"])


if __name__ == "__main__":
    {f.__name__: f for f in (optimum, cost, memory, serve, peer, walk)}[sys.argv[1]](*sys.argv[2:])
