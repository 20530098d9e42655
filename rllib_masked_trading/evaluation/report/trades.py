"""The bars, fills and round trips that trades.js and trips.js show, cut to a size for a page.

What is cut is never misdrawn: a row that stands for several bars has the lowest and the highest
level held in them, and says that it is a summary.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.evaluation.backtest import tables
from rllib_masked_trading.evaluation.backtest.round_trips import (
    open_trades,
    round_trips,
    splits_so_far,
)
from rllib_masked_trading.evaluation.labels import label
from rllib_masked_trading.evaluation.report import charts
from rllib_masked_trading.evaluation.report.packing import floats, milliseconds
from rllib_masked_trading.evaluation.statistics.summary import Analysis
from rllib_masked_trading.evaluation.wording import subject
from rllib_masked_trading.market.orders import REASONS

# With these, the three take about 4 MB.
ROWS, FILLS, TRIPS = 250_000, 30_000, 50_000
DETAILED = 2_000  # of the round trips, whose bars and fills are kept before any others
OUTLINE = 20_000  # of the rows, for the highs and lows of all the symbols' prices
MAX_LEVELS = 256  # that a byte can tell apart
SYMBOLS = 200  # the busiest have a chart, as well as those with a listed round trip
MARGIN, WIDE_MARGIN = 5, 15  # bars shown around a round trip; the wider where none are left out
SKIPS_BARS, SKIPS_FILLS = 1, 2  # bits of a row's `skips`
OPEN = "open"  # the reason of a fill that stands for the end of an open trade


class _Held(NamedTuple):
    """A row for each bar, and for each write-off of a symbol that had no bar then."""

    owner: np.ndarray
    time: np.ndarray
    close: np.ndarray
    level: np.ndarray
    edges: np.ndarray  # where each symbol's rows start, and where the last one's end


def trades(analysis: Analysis) -> dict[str, Any]:
    symbols = analysis.backtest.scenario.symbols
    fills, owner = _fills(analysis)
    held, at = _held(analysis, owner, fills["timestamp"].astype("int64").to_numpy())
    actions = tables.actions_table(analysis.backtest).to_pandas()
    every, trip_of = round_trips(fills, splits_so_far(fills, actions))
    trips = _listed(every, held.time[at[every["last"]]])
    trips = trips.assign(owner=owner[trips["last"]], opened=at[trips["first"]])
    trips = trips.assign(closed=at[trips["last"]])
    margin = MARGIN if len(held.time) > ROWS else WIDE_MARGIN
    trips["start"] = np.maximum(trips["opened"] - margin, held.edges[trips["owner"]])
    trips["end"] = np.minimum(trips["closed"] + margin, held.edges[trips["owner"] + 1] - 1)

    busiest = np.argsort(-np.bincount(owner, minlength=len(symbols)), kind="stable")
    charted = np.union1d(busiest[:SYMBOLS], trips["owner"])
    real = (fills["reason"] != OPEN).to_numpy()
    shown = _shown_fills(trips, trip_of, real & np.isin(owner, charted), held.time[at])
    kept = _kept_rows(held, charted, trips.head(DETAILED), at[shown])
    row_edges = np.searchsorted(held.owner[kept], [*charted, len(symbols)])
    # A symbol's last row stands for itself, and not for the uncharted symbols after it.
    stops = np.minimum([*kept[1:], len(held.time)], held.edges[held.owner[kept] + 1])
    spans = np.column_stack([kept, stops]).ravel()
    levels = np.unique(held.level)
    if len(levels) > MAX_LEVELS:  # targets of any number, each drawn at the nearest of these
        grid = np.linspace(levels[0], levels[-1], MAX_LEVELS - 1)
        levels = np.union1d(grid, 0)
    level = np.append(np.searchsorted((levels[1:] + levels[:-1]) / 2, held.level), 0)
    left_out = np.bincount(
        np.delete(at, np.union1d(shown, np.flatnonzero(~real))), None, len(level)
    )
    skips = SKIPS_BARS * (stops - kept > 1) + SKIPS_FILLS * (
        np.add.reduceat(left_out, spans)[::2] > 0
    )

    who = "the targets" if subject(analysis.summary) == "Targets" else "the policy"
    reasons = {name: who if name == "order" else label(name).lower() for name in REASONS}
    reasons[OPEN] = ""
    trips, marked = trips.sort_index(), fills.iloc[shown]
    return {
        "rows": {
            "time": milliseconds(held.time[kept]),
            "close": floats(held.close[kept]),
            "low": np.minimum.reduceat(level, spans)[::2].astype("u1"),
            "high": np.maximum.reduceat(level, spans)[::2].astype("u1"),
            "skips": skips.astype("u1"),
        },
        "fills": {
            "row": np.searchsorted(kept, at[shown]).astype("i4"),
            **{key: floats(marked[key]) for key in ("price", "quantity", "position")},
            "reason": pd.Index(reasons).get_indexer(marked["reason"]).astype("u1"),
            "ends": marked["profit"].notna().to_numpy("u1"),
            "trip": trips.index.get_indexer(trip_of[shown]).astype("i4"),
        },
        "trips": {
            "symbol": np.searchsorted(charted, trips["owner"]).astype("i4"),
            **{key: milliseconds(held.time[trips[key]]) for key in ("opened", "closed")},
            "bars": (trips["closed"] - trips["opened"]).to_numpy("i4"),
            **{key: trips[key].to_numpy("f8") for key in ("profit", "costs")},  # to the cent
            **{key: floats(trips[key]) for key in ("size", "entry", "exit")},
            "gain": floats(trips["return"]),
            "long": trips["long"].to_numpy("u1"),
            "reason": pd.Index(reasons).get_indexer(trips["reason"]).astype("u1"),
        },
        "symbols": [symbols[i] for i in charted],
        "edges": row_edges.tolist(),
        "levels": levels.tolist(),
        "reasons": list(reasons.values()),
        "margin": margin,
        "first": int(np.searchsorted(charted, busiest[0])),
        "colours": charts.COLOURS,
        "folds": charts.fold_marks(analysis),
    }


def _fills(analysis: Analysis) -> tuple[pd.DataFrame, np.ndarray]:
    """With one more to end each open trade; and the index of each one's symbol."""
    ends = open_trades(analysis.backtest, analysis.trades).assign(reason=OPEN)
    fills = pd.concat([analysis.trades[analysis.trades["filled"]], ends])
    owner = pd.Index(analysis.backtest.scenario.symbols).get_indexer(fills["symbol"])
    order = np.argsort(owner, kind="stable")
    return fills.iloc[order].reset_index(drop=True), owner[order]


def _held(analysis: Analysis, owner: np.ndarray, times: np.ndarray) -> tuple[_Held, np.ndarray]:
    """Also the row of each fill, given its symbol and its time."""
    scenario, log = analysis.backtest.scenario, analysis.backtest.log
    time, owners = scenario.bars.time[log.row], analysis.backtest.owner
    every = np.arange(len(scenario.symbols) + 1)
    edges, at = np.searchsorted(owners, every), np.zeros(len(times), np.int64)
    for symbol, (first, stop) in enumerate(pairwise(np.searchsorted(owner, every))):
        own = time[edges[symbol] : edges[symbol + 1]]
        at[first:stop] = edges[symbol] + np.searchsorted(own, times[first:stop])
    no_bar = (at == edges[owner + 1]) | (time.take(at, mode="clip") != times)
    close, before = analysis.backtest.close, at[no_bar]
    owners = np.insert(owners, before, owner[no_bar])
    held = _Held(
        owners,
        np.insert(time, before, times[no_bar]),
        np.insert(close, before, close[before - 1]),
        np.insert(log.account["level"], before, 0),
        np.searchsorted(owners, every),
    )
    return held, at + np.cumsum(no_bar) - no_bar


def _listed(trips: pd.DataFrame, closed: np.ndarray) -> pd.DataFrame:
    """The open ones, then the worst, the best and the latest in turn, by their `rank`."""
    measures = (trips["profit"], -trips["profit"], pd.Series(-closed))
    rank = np.min([measure.rank(method="first") for measure in measures], axis=0)
    rank[trips["reason"] == OPEN] = 0
    return trips.assign(rank=rank + 1).sort_values("rank", kind="stable").head(TRIPS)


def _shown_fills(
    trips: pd.DataFrame, trip_of: np.ndarray, charted: np.ndarray, time: np.ndarray
) -> np.ndarray:
    """The first and last of each detailed round trip, then the others by rank, or the latest."""
    rank = trips["rank"].reindex(trip_of).fillna(np.inf).to_numpy(copy=True)
    rank[trips[["first", "last"]].head(DETAILED).to_numpy().ravel()] = 0
    order = np.lexsort((-time, rank))
    return np.sort(order[charted[order]][:FILLS])


def _kept_rows(
    held: _Held, charted: np.ndarray, trips: pd.DataFrame, of_fills: np.ndarray
) -> np.ndarray:
    """Each price's outline, the fills' bars, and every change of level if there is room for all.
    The rest go to the listed round trips, short and high-ranking ones first."""
    rows = np.flatnonzero(np.isin(held.owner, charted))
    if len(rows) <= ROWS:
        return rows
    need = np.full(len(held.time), np.inf)  # the lower, the sooner it is kept
    for start, end, rank in trips[["start", "end", "rank"]].itertuples(index=False):
        around = need[start : end + 2]
        np.minimum(around, rank * len(around), out=around)
    points = np.clip(OUTLINE // len(charted), 8, charts.POINTS)
    for start, stop in zip(held.edges[charted], held.edges[charted + 1], strict=True):
        need[start + charts.thin(held.close[start:stop], points)] = 0
    need[of_fills] = 0
    changes = rows[1:][np.diff(held.level[rows]) != 0]
    if len(np.union1d(changes, np.flatnonzero(need == 0))) <= 0.75 * ROWS:
        need[changes] = 0
    order = rows[np.lexsort((-held.time[rows], need[rows]))]
    return np.sort(order[: max(ROWS, np.count_nonzero(need == 0))])
