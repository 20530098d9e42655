"""Decisions as episodes that BC and MARWIL learn from, in RLlib's layout of a row for each step."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.files import write_file
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rates import take_in_units
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.step import RUIN_FLOOR
from rllib_masked_trading.masking.checks import check_observation, require_legal
from rllib_masked_trading.masking.spaces import (
    ACTION_MASK,
    OBSERVATIONS,
    layout_of,
    require_recordable,
)
from rllib_masked_trading.outputs import has_columns, output_file

STEP_COLUMNS = (
    "timestamp",
    "symbol",
    "close",
    "equity",
    "account",
    "action_mask",
    "action",
    "target",
)


class Row(NamedTuple):
    """Under RLlib's names."""

    eps_id: str
    obs: Any
    actions: Any
    rewards: float
    new_obs: Any
    terminateds: bool
    truncateds: bool


def record_episodes(
    env: gym.Env,
    decide: Callable[[dict[str, Any]], Any],
    path: str | os.PathLike[str],
    *,
    steps: int,
    seed: int = 0,
    overwrite: bool = False,
) -> None:
    """Run `steps` steps of a masked env, and write them to a new Parquet file.

    `decide` takes the observation, including its mask, and returns the action. An illegal one is an
    error.
    """
    if steps < 1:
        raise UserError(f"steps must be 1 or more, not {steps}")
    _write(path, _played(env, decide, steps, seed), overwrite)


def record_backtest(
    experiment: MarketSettings,
    steps: pd.DataFrame | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
) -> None:
    """Write a backtest's decisions to a new Parquet file, with an episode for each symbol.

    `steps` is the backtest's `steps`, or its steps.parquet. Each decision is stored with what
    `TradingEnv(experiment)` would have shown, and its reward is the change in log equity.
    """
    frame = steps if isinstance(steps, pd.DataFrame) else pd.read_parquet(steps)
    _write(path, _traded(experiment, frame), overwrite)


def _played(env: gym.Env, decide: Callable[[Any], Any], steps: int, seed: int) -> Iterator[Row]:
    layout = layout_of(env.observation_space, env.action_space)
    require_recordable(env.observation_space, env.action_space)
    episode, step, (observation, _) = 0, 0, env.reset(seed=seed)
    for left in reversed(range(steps)):
        before = _cells(observation)
        try:
            legal = check_observation(observation, layout)
            action = decide(observation)
            require_legal(action, legal, layout)
        except MaskError as error:
            raise MaskError(f"At step {step} of episode {episode}: {error}") from None
        observation, reward, terminated, truncated, _ = env.step(action)
        ends = bool(terminated), bool(truncated or not (left or terminated))
        yield Row(str(episode), before, _cells(action), float(reward), _cells(observation), *ends)
        step += 1
        if left and any(ends):
            episode, step, (observation, _) = episode + 1, 0, env.reset()


def _traded(experiment: MarketSettings, frame: pd.DataFrame) -> Iterator[Row]:
    if missing := [name for name in STEP_COLUMNS if name not in frame]:
        raise UserError(f"these are not a backtest's steps: they have no column {missing[0]!r}")
    if experiment.book is not None:
        raise UserError("a book's names decide together, so its backtest cannot be recorded")
    dataset = prepare(experiment.data)
    market = Market.build(experiment, dataset)
    levels = market.levels["value"]
    for symbol, part in frame.sort_values("timestamp").groupby("symbol"):
        rows = _bar_rows(dataset.bars, str(symbol), part)
        # A file of targets may start before the features do.
        first, last = dataset.periods["all"][dataset.bars.symbols.index(str(symbol))]
        known = (first <= rows) & (rows <= last)
        part, rows = part[known], rows[known]
        if len(rows) < 2:
            continue
        masks, actions = np.stack(part["action_mask"].tolist()), part["action"].to_numpy()
        if (
            masks.shape[1] != len(levels)
            or (levels[actions] != part["target"]).any()
            or actions.min() < 0
        ):
            raise UserError("the backtest was not made with this experiment's account.positions")
        books = Books(market, len(rows))  # one at each close
        accounts, books.state.rows[:, 0] = books.state.accounts[:, 0], rows
        for name in records.ACCOUNT_FIELDS:
            accounts[name] = [account[name] for account in part["account"]]
        take_in_units(accounts, market.terms, market.rates, rows)
        observations = np.empty((len(rows), market.observation_size), np.float32)
        books.observe(books.all, observations)
        pairs = zip(observations, masks.astype(np.int8), strict=True)
        seen = [{OBSERVATIONS: features, ACTION_MASK: mask} for features, mask in pairs]
        equity = part["equity"].to_numpy()
        for t in range(len(rows) - 1):
            reward = float(np.log(max(equity[t + 1] / equity[t], RUIN_FLOOR)))
            ruined = bool(equity[t + 1] <= 0)
            last = t == len(rows) - 2 and not ruined
            yield Row(str(symbol), seen[t], int(actions[t]), reward, seen[t + 1], ruined, last)
            if ruined:
                break


def _bar_rows(bars: Bars, symbol: str, part: pd.DataFrame) -> np.ndarray:
    if symbol in bars.symbols:
        own = bars.rows(bars.symbols.index(symbol))
        times = part["timestamp"].dt.as_unit("us").astype("int64").to_numpy()
        rows = np.minimum(own.start + np.searchsorted(bars.time[own], times), own.stop - 1)
        closes = bars.close, bars.traded.get("close", bars.close)
        alike = any(np.allclose(close[rows], part["close"]) for close in closes)
        if alike and (bars.time[rows] == times).all():
            return rows
    raise UserError(f"the backtest's bars of {symbol} are not those of this experiment's data")


def _cells(value: Any) -> Any:
    """A copy that Parquet can hold. Arrays are flat, and take their space's shape when read."""
    if isinstance(value, Mapping):
        return {key: _cells(part) for key, part in value.items()}
    array = np.asarray(value)
    return array.flatten() if array.ndim else array.item()


def _write(location: str | os.PathLike[str], rows: Iterable[Row], overwrite: bool) -> None:
    path = output_file(location, overwrite, "a recording", partial(has_columns, names=Row._fields))
    columns = list(zip(*rows, strict=True))
    if not columns:
        raise UserError("there is no decision to record: no symbol has two bars with features")
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(dict(zip(Row._fields, map(list, columns), strict=True))), sink)
    write_file(path, sink.getvalue().to_pybytes())
