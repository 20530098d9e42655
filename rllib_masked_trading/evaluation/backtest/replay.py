"""The loop of a backtest: one account for each symbol, bar by bar.

It calls the ledger that training does and the decision step that `Policy.act` does, so all agree.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numba.extending import register_jitable

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.data.bars import Bars, iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market import hooks, records
from rllib_masked_trading.market.execution import advance
from rllib_masked_trading.market.ledger import reset_account
from rllib_masked_trading.market.observation import observe
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.tape import Delistings, check_tape, find_delistings, make_tape
from rllib_masked_trading.policy import step
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.scoring import Perceptron, Scorer, action_values, choose
from rllib_masked_trading.policy.step import HELD, Scene


class Log(NamedTuple):
    """An entry for each bar that is traded, grouped by symbol and oldest first."""

    row: np.ndarray  # of the bars
    first: np.ndarray  # whether it is its symbol's first entry
    fills: np.ndarray  # what the bar did to the account
    account: np.ndarray  # at the bar's close, as the decision saw it
    equity: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    preferred: np.ndarray  # the action that was wanted, had there been no mask
    blocked: np.ndarray  # the bits of the rules that block `preferred`
    gated: np.ndarray  # whether the confidence gate made the action a hold


@dataclass(frozen=True)
class Scenario:
    """What is traded, and on what terms."""

    bars: Bars
    periods: np.ndarray  # int64 [symbols, 2]: each one's first and last row, or (-1, -1)
    account: AccountSettings
    rules: RuleSettings
    intervals: np.ndarray  # int64 [symbols], in microseconds

    @cached_property
    def tape(self) -> np.ndarray:
        tape = make_tape(self.bars, self.rules, self.intervals)
        check_tape(tape, self.rules, self.intervals)
        tape["delisted"][self.delistings.row] = True
        return tape

    @cached_property
    def delistings(self) -> Delistings:
        return find_delistings(self.bars, self.intervals, self.periods, self.account)

    @cached_property
    def levels(self) -> np.ndarray:
        return records.make_levels(self.account, self.rules)

    @cached_property
    def symbols(self) -> list[str]:
        """Those with bars in the period. They share the cash equally."""
        return [self.bars.symbols[i] for i in np.flatnonzero(self.periods[:, 0] >= 0)]

    def new_log(self) -> Log:
        first, last = self.periods[self.periods[:, 0] >= 0].T
        lengths = last - first + 1
        starts, count = np.cumsum(lengths) - lengths, int(lengths.sum())
        log = Log(
            row=np.arange(count) + np.repeat(first - starts, lengths),
            first=np.zeros(count, bool),
            fills=np.zeros(count, records.FILLS),
            account=np.zeros(count, records.ACCOUNT),
            equity=np.zeros(count),
            mask=np.zeros((count, len(self.levels)), bool),
            action=np.zeros(count, np.int64),
            preferred=np.zeros(count, np.int64),
            blocked=np.zeros(count, np.int64),
            gated=np.zeros(count, bool),
        )
        log.first[starts] = True
        return log


_NO_NETWORK = Perceptron()


class Trader(NamedTuple):
    """Who decides: a file of targets, else chance, else a fixed preference, else a network.

    One type serves all four, so that the loop is compiled once.
    """

    targets: np.ndarray = np.zeros(0, np.int64)  # an action for each bar; -1 keeps the level
    draws: np.ndarray = np.zeros(0)  # in [0, 1), for each entry of the log
    preference: np.ndarray = np.zeros(0)  # for each action
    scorer: Scorer = _NO_NETWORK
    features: np.ndarray = np.zeros((0, 0), np.float32)
    observation_size: int = 0  # 0 for the three that need no network
    volatility: float = 1.0

    @classmethod
    def of(cls, policy: Policy, features: np.ndarray) -> Self:
        return cls(
            scorer=policy.scorer,
            features=features,
            observation_size=policy.manifest.network.observation_size,
            volatility=float(policy.terms["volatility"][0]),
        )


def replay(scenario: Scenario, trader: Trader, log: Log, entries: np.ndarray | None = None) -> Log:
    """Fill `entries` of the log (by default all), carrying on from those before them."""
    entries = np.arange(len(log.row)) if entries is None else entries
    trader = trader._replace(features=records.read_only(trader.features))
    terms = records.make_terms(
        scenario.account, scenario.rules, trader.volatility, symbols=len(scenario.symbols)
    )
    scene = Scene(scenario.tape, trader.features, scenario.levels, terms, trader.observation_size)
    if isinstance(trader.scorer, Perceptron) and not scenario.rules.mask_function:
        _walk(scene, trader, log, entries)
    else:
        _walk_in_python(scenario, scene, trader, log, entries)
    return log


@compiled
def _walk(scene: Scene, trader: Trader, log: Log, entries: np.ndarray) -> None:
    observation = np.empty(scene.observation_size, np.float32)
    blocked, scores = np.empty(len(scene.levels), np.int64), np.empty(len(scene.levels))
    for i in entries:
        _carry(scene, log, i)
        row, account, mask = log.row[i], log.account[i], log.mask[i]
        bar = scene.tape[row]
        step.write_blocked(scene, account, bar, blocked)
        for action in range(len(mask)):
            mask[action] = blocked[action] == 0
        if scene.observation_size:
            observe(account, bar, scene.features, row, scene.terms[0], observation)
            values = action_values(trader.scorer, observation, mask)  # type: ignore[arg-type]
            temperature = trader.scorer.temperature
            action, gate = step.conclude(scene, account, bar, mask, values, temperature, scores)
            _note_decision(log, i, action, gate, values, blocked)
        else:
            _follow(scene, trader, log, i, blocked, scores)


def _walk_in_python(
    scenario: Scenario, scene: Scene, trader: Trader, log: Log, entries: np.ndarray
) -> None:
    """For a mask function or a scorer that is Python: each symbol's first bar, then its second."""
    path = scenario.rules.mask_function
    function = hooks.import_function(path, "rules.mask_function") if path else None
    starts = np.flatnonzero(log.first[entries] | (np.diff(entries, prepend=-2) > 1))
    lengths = np.diff(starts, append=len(entries))
    longest_first = np.argsort(-lengths, kind="stable")  # so that those that go on are a prefix
    starts, lengths = starts[longest_first], lengths[longest_first]
    state = np.zeros((len(starts), trader.scorer.state_size), np.float32)
    for age in range(lengths.max(initial=0)):
        now = entries[starts[lengths > age] + age]
        _carry_all(scene, log, now)
        accounts, rows = log.account[now], log.row[now]
        blocked = step.mask(scene, accounts, rows, function, scenario.bars.columns)
        log.mask[now] = masks = blocked == 0
        if scene.observation_size:
            made = step.decide(trader.scorer, scene, accounts, rows, masks, state[: len(now)])
            if not np.isfinite(made.values).all():
                when = iso_time(scenario.bars.time[rows[~np.isfinite(made.values).all(1)][0]])
                raise UserError(f"the policy's network gives NaN or infinity at the bar of {when}")
            _note_all(log, now, made, blocked)
        else:
            _follow_all(scene, trader, log, now, blocked)


@inlined
def _carry(scene: Scene, log: Log, i: int) -> None:
    """Bring the account to the close of entry `i`."""
    row, account, terms = log.row[i], log.account[i], scene.terms[0]
    if log.first[i]:
        reset_account(account, terms.cash)
        log.equity[i] = account.cash
    else:
        log.account[i] = log.account[i - 1]
        last, target = scene.tape[row - 1], scene.levels[log.action[i - 1]].value
        log.equity[i] = advance(account, last, scene.tape[row], target, terms, log.fills[i])


@inlined
def _note_decision(
    log: Log, i: int, action: int, gate: int, values: np.ndarray, blocked: np.ndarray
) -> None:
    preferred = 0
    for other in range(len(values)):  # of equals, the first that is legal
        tied = values[other] == values[preferred] and blocked[preferred] and not blocked[other]
        if tied or values[other] > values[preferred]:
            preferred = other
    log.action[i], log.gated[i] = action, gate == HELD
    log.preferred[i], log.blocked[i] = preferred, blocked[preferred]


@inlined
def _follow(
    scene: Scene, trader: Trader, log: Log, i: int, blocked: np.ndarray, scores: np.ndarray
) -> None:
    """Decide without a network."""
    mask = log.mask[i]
    if len(trader.targets):
        hold, target = step.hold_action(scene.levels, log.account[i]), trader.targets[log.row[i]]
        preferred = target if target >= 0 else hold
        action = preferred if mask[preferred] else hold
    elif len(trader.draws):
        preferred = action = _draw(mask, trader.draws[i])
    else:
        preferred = action = choose(trader.preference, mask, 1.0, scores)
    log.action[i], log.preferred[i], log.blocked[i] = action, preferred, blocked[preferred]


@register_jitable
def _draw(mask: np.ndarray, draw: float) -> int:
    left = int(draw * np.count_nonzero(mask))
    for action in range(len(mask)):
        left -= mask[action]
        if left < 0:
            return action
    return -1


@compiled
def _carry_all(scene: Scene, log: Log, entries: np.ndarray) -> None:
    for i in entries:
        _carry(scene, log, i)


@compiled
def _note_all(log: Log, entries: np.ndarray, made: step.Decisions, blocked: np.ndarray) -> None:
    for k, i in enumerate(entries):
        _note_decision(log, i, made.action[k], made.gate[k], made.values[k], blocked[k])


@compiled
def _follow_all(
    scene: Scene, trader: Trader, log: Log, entries: np.ndarray, blocked: np.ndarray
) -> None:
    scores = np.empty(len(scene.levels))
    for k, i in enumerate(entries):
        _follow(scene, trader, log, i, blocked[k], scores)
