"""One account's part in a step of a vector of episodes. The CPU and CUDA loops both call these."""

import math
from typing import Any

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.ledger import advance, equity_at, reset_account, unrealized_return
from rllib_masked_trading.market.records import Record
from rllib_masked_trading.market.rules import blocked_by

Array = Any  # a NumPy or a device array

ACCOUNT_FEATURES = 3
RUIN_FLOOR = 1e-6  # ruin has no logarithm; its reward is that of keeping a millionth
MODULUS = 2**31 - 1  # of the Lehmer generator, whose products fit an int64 on every target


@inlined
def observe(
    account: Record, bar: Record, features: Array, row: int, terms: Record, observation: Array
) -> None:
    """Write the window of features that ends at `row`, oldest first, then the account's state.

    `features` is `[bars, width]`.
    """
    size = observation.shape[0] - ACCOUNT_FEATURES
    # A window is one run of memory. Known not to be negative, its copy is vectorised.
    flat, start = features.flat, max((row + 1) * features.shape[1] - size, 0)
    for i in range(size):
        observation[i] = flat[start + i]
    gain = unrealized_return(account, bar.close) / (10 * terms.volatility)
    observation[size] = account.level / terms.leverage
    observation[size + 1] = gain / (1 + abs(gain))
    observation[size + 2] = account.bars_in_position / (account.bars_in_position + 16)


@inlined
def write_mask(account: Record, bar: Record, levels: Array, terms: Record, mask: Array) -> None:
    for action in range(levels.shape[0]):
        mask[action] = blocked_by(account, bar, levels[action], terms) == 0


@inlined
def step(
    account: Record, episode: Record, tape: Array, target: float, terms: Record, fills: Record
) -> tuple[float, float, bool, bool]:
    """Returns the raw reward, the shaped one, and whether it terminated or was truncated."""
    last = tape[episode.row]
    episode.row += 1
    bar = tape[episode.row]
    before = equity_at(account, last.close)
    equity = advance(account, last, bar, target, terms, fills)
    raw = math.log(max(equity / before, RUIN_FLOOR))
    shaped = raw + terms.drawdown_penalty * min(unrealized_return(account, bar.close), 0.0)
    return raw, shaped, equity <= 0, equity > 0 and episode.row == episode.last


@inlined
def restart(account: Record, episode: Record, spans: Array, length: int, terms: Record) -> None:
    """Start a flat account at a random row of a span, or at a span's first if `length` is 0."""
    episode.random = episode.random * 48271 % MODULUS
    low, high = 0, spans.shape[0] - 1
    start = episode.random % (spans[high].before + spans[high].last - spans[high].first)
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
    reset_account(account, terms.cash)


@inlined
def label(episode: Record, tape: Array, horizon: int, terms: Record) -> float:
    """The log return over the next `horizon` bars in volatilities, or NaN past the period."""
    if episode.row + horizon > episode.end:
        return math.nan
    change = math.log(tape[episode.row + horizon].close / tape[episode.row].close)
    return change / (terms.volatility * math.sqrt(horizon))


# `world` is `Market.world()`, `state` is (accounts, episodes, fills), and `out` is a `Step`.


@inlined
def _show(i: int, world: tuple, state: tuple, out: Any) -> None:
    tape, features, _, levels, terms, _, horizon = world
    account, episode = state[0][i], state[1][i]
    bar = tape[episode.row]
    observe(account, bar, features, episode.row, terms[0], out.observation[i])
    write_mask(account, bar, levels, terms[0], out.mask[i])
    if horizon > 0:
        out.label[i] = label(episode, tape, horizon, terms[0])


@inlined
def step_env(i: int, world: tuple, state: tuple, action: int, out: Any) -> None:
    tape, _, _, levels, terms, _, _ = world
    accounts, episodes, fills = state
    result = step(accounts[i], episodes[i], tape, levels[action].value, terms[0], fills[i])
    out.raw_reward[i], out.reward[i], out.terminated[i], out.truncated[i] = result
    _show(i, world, state, out)


@inlined
def restart_env(i: int, world: tuple, state: tuple, out: Any) -> None:
    _, _, spans, levels, terms, length, _ = world
    for column in range(out.observation.shape[1]):
        out.final_observation[i, column] = out.observation[i, column]
    for action in range(levels.shape[0]):
        out.final_mask[i, action] = out.mask[i, action]
    restart(state[0][i], state[1][i], spans, length, terms[0])
    _show(i, world, state, out)


@inlined
def advance_env(i: int, world: tuple, state: tuple, action: int, out: Any) -> None:
    step_env(i, world, state, action, out)
    if out.terminated[i] or out.truncated[i]:
        restart_env(i, world, state, out)
