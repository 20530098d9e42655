"""One account's part in a step of a vector of episodes. The CPU and CUDA loops both call these."""

import math
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.execution import advance
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.exits import delisting_price
from rllib_masked_trading.market.kernel.ledger import equity_at, reset_account, unrealized_return
from rllib_masked_trading.market.kernel.records import Episode
from rllib_masked_trading.market.rules.blocking import blocked_by
from rllib_masked_trading.market.rules.limits import MODULUS
from rllib_masked_trading.market.sim.observation import observe

RUIN_FLOOR = 1e-6  # ruin has no logarithm; its reward is that of keeping a millionth

# In the CUDA loop, each array of these three records is a device array.


class MarketArrays(NamedTuple):
    """What the kernel reads of a `Market`."""

    tape: np.ndarray  # BAR [bars]
    features: np.ndarray  # float32 [bars, width]
    spans: np.ndarray  # SPAN [symbols]
    levels: np.ndarray  # LEVEL [actions]
    terms: np.ndarray  # TERMS: of any symbol, then of each that has its own
    rates: np.ndarray  # RATES [bars], or [0]
    episode_length: int
    horizon: int


class State(NamedTuple):
    """What the kernel changes, with a record for each env."""

    accounts: np.ndarray
    episodes: np.ndarray
    fills: np.ndarray
    terms: np.ndarray  # for `terms_at`


class Step(NamedTuple):
    """Where a step writes, with a row for each env.

    After `restart`, an env that ended shows its new episode in `observation` and `mask`, and the
    old one's end in `final_observation` and `final_mask`.
    """

    observation: np.ndarray
    mask: np.ndarray
    label: np.ndarray  # of `observation`, for the forecaster; NaN where there is none
    reward: np.ndarray
    raw_reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observation: np.ndarray
    final_mask: np.ndarray


@inlined
def step_env(i: int, market: MarketArrays, state: State, action: int, out: Step) -> None:
    account, episode = state.accounts[i], state.episodes[i]
    terms = terms_at(market.terms, market.rates, episode.row, state.terms, i)
    last = market.tape[episode.row]
    episode.row += 1
    bar = market.tape[episode.row]
    before = equity_at(account, last.close)
    equity = advance(account, last, bar, market.levels[action].value, terms, state.fills[i])
    worth = equity
    if bar.delisted and episode.row == episode.end:  # no later step would bear the loss
        worth = equity_at(account, delisting_price(bar, terms))
    raw = math.log(max(worth / before, RUIN_FLOOR))
    out.raw_reward[i] = raw
    out.reward[i] = raw + terms.drawdown_penalty * min(unrealized_return(account, bar.close), 0.0)
    out.terminated[i] = equity <= 0
    out.truncated[i] = equity > 0 and episode.row == episode.last
    _write_view(i, market, state, out)


@inlined
def restart_env(i: int, market: MarketArrays, state: State, out: Step) -> None:
    for column in range(out.observation.shape[1]):
        out.final_observation[i, column] = out.observation[i, column]
    for action in range(market.levels.shape[0]):
        out.final_mask[i, action] = out.mask[i, action]
    draw_episode(state.episodes[i], market.spans, market.episode_length)
    reset_account(state.accounts[i], market.terms[0].cash)
    _write_view(i, market, state, out)


@inlined
def advance_env(i: int, market: MarketArrays, state: State, action: int, out: Step) -> None:
    step_env(i, market, state, action, out)
    if out.terminated[i] or out.truncated[i]:
        restart_env(i, market, state, out)


@inlined
def _write_view(i: int, market: MarketArrays, state: State, out: Step) -> None:
    """The observation, the mask and the label."""
    account, episode = state.accounts[i], state.episodes[i]
    terms = terms_at(market.terms, market.rates, episode.row, state.terms, i)
    bar = market.tape[episode.row]
    observe(account, bar, market.features, episode.row, terms, out.observation[i])
    for action in range(market.levels.shape[0]):
        out.mask[i, action] = blocked_by(account, bar, market.levels[action], terms) == 0
    if market.horizon > 0:
        out.label[i] = label(episode.row, episode.end, market)


@inlined
def draw(episode: Episode) -> int:
    """From 1 to MODULUS - 1, by Lehmer's generator."""
    episode.random = episode.random * 48271 % MODULUS
    return episode.random


@inlined
def draw_episode(episode: Episode, spans: np.ndarray, length: int) -> None:
    """Start at a random row of a span, or at a span's first if `length` is 0."""
    low, high = 0, spans.shape[0] - 1
    start = draw(episode) % (spans[high].before + spans[high].last - spans[high].first)
    while low < high:
        middle = (low + high + 1) // 2
        if spans[middle].before <= start:
            low = middle
        else:
            high = middle - 1
    span = spans[low]
    episode.end = span.last
    episode.row = span.first + start - span.before if length > 0 else span.first
    episode.last = min(episode.row + length, span.last) if length > 0 else span.last


@inlined
def label(row: int, end: int, market: MarketArrays) -> float:
    """The log return over the next `horizon` bars in volatilities, or NaN past the row `end`."""
    if row + market.horizon > end:
        return math.nan
    growth = market.tape[row + market.horizon].close / market.tape[row].close
    if market.rates.shape[0] > 0:
        growth *= market.rates[row + market.horizon].adjustment / market.rates[row].adjustment
    return math.log(growth) / (market.terms[0].volatility * math.sqrt(market.horizon))
