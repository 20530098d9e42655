"""The loop of a backtest: one account for each symbol, bar by bar.

It calls the ledger that training does and the decision step that `Policy.act` does, so all agree.
"""

import numpy as np
from numba.extending import register_jitable

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.book_engine import replay_book
from rllib_masked_trading.evaluation.backtest.log import Log, note_decision
from rllib_masked_trading.evaluation.backtest.scenario import Scenario, Trader
from rllib_masked_trading.market.execution import advance
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.ledger import reset_account
from rllib_masked_trading.market.kernel.records import TERMS
from rllib_masked_trading.market.sim.joint_mask import flat_action
from rllib_masked_trading.market.sim.observation import observe
from rllib_masked_trading.policy.decide import step
from rllib_masked_trading.policy.decide.scoring import Perceptron, action_values, choose
from rllib_masked_trading.policy.decide.step import Scene


def replay(scenario: Scenario, trader: Trader, log: Log, entries: np.ndarray | None = None) -> Log:
    """Fill `entries` of the log (by default all), carrying on from those before them."""
    entries = np.arange(len(log.row)) if entries is None else entries
    if len(trader.targets):
        trader = trader._replace(targets=scenario.standing(trader.targets))
    if scenario.book:
        replay_book(scenario, trader, log, entries)
        return log
    trader = trader._replace(features=records.read_only(trader.features))
    arrays = scenario.tape, trader.features, scenario.levels, scenario.terms(trader.volatility)
    scene = Scene(*arrays, trader.observation_size, scenario.rates)
    if isinstance(trader.scorer, Perceptron) and not scenario.rules.mask_function:
        _walk(scene, trader, log, entries)
    else:
        _walk_in_python(scenario, scene, trader, log, entries)
    return log


@compiled
def _walk(scene: Scene, trader: Trader, log: Log, entries: np.ndarray) -> None:
    observation, spare = np.empty(scene.observation_size, np.float32), np.empty(1, TERMS)
    blocked, scores = np.empty(len(scene.levels), np.int64), np.empty(len(scene.levels))
    for i in entries:
        _carry(scene, log, i, spare)
        row, account, mask = log.row[i], log.account[i], log.mask[i]
        bar, terms = scene.tape[row], terms_at(scene.terms, scene.rates, row, spare, 0)
        step.write_blocked(scene, account, bar, terms, blocked)
        for action in range(len(mask)):
            mask[action] = blocked[action] == 0
        if scene.observation_size:
            observe(account, bar, scene.features, row, terms, observation)
            values = action_values(trader.scorer, observation, mask)  # type: ignore[arg-type]
            temperature = trader.scorer.temperature
            action, gate = step.conclude(
                scene, account, bar, terms, mask, values, temperature, scores
            )
            note_decision(log, i, action, gate, values, blocked)
        else:
            _follow(scene, trader, log, i, blocked, scores)


def _walk_in_python(
    scenario: Scenario, scene: Scene, trader: Trader, log: Log, entries: np.ndarray
) -> None:
    """For a mask function or a scorer that is Python: each symbol's first bar, then its second."""
    starts = np.flatnonzero(log.first[entries] | (np.diff(entries, prepend=-2) > 1))
    lengths = np.diff(starts, append=len(entries))
    longest_first = np.argsort(-lengths, kind="stable")  # so that those that go on are a prefix
    starts, lengths = starts[longest_first], lengths[longest_first]
    state = np.zeros((len(starts), trader.scorer.state_size), np.float32)
    for age in range(lengths.max(initial=0)):
        now = entries[starts[lengths > age] + age]
        _carry_all(scene, log, now)
        accounts, rows = log.account[now], log.row[now]
        blocked = step.mask(scene, accounts, rows, scenario.mask_function, scenario.bars.columns)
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
def _carry(scene: Scene, log: Log, i: int, spare: np.ndarray) -> None:
    """Bring the account to the close of entry `i`."""
    row, account = log.row[i], log.account[i]
    if log.first[i]:
        reset_account(account, scene.terms[0].cash)
        log.equity[i] = account.cash
    else:
        log.account[i] = log.account[i - 1]
        last, target = scene.tape[row - 1], scene.levels[log.action[i - 1]].value
        terms = terms_at(scene.terms, scene.rates, row - 1, spare, 0)
        log.equity[i] = advance(account, last, scene.tape[row], target, terms, log.fills[i])


@inlined
def _follow(
    scene: Scene, trader: Trader, log: Log, i: int, blocked: np.ndarray, scores: np.ndarray
) -> None:
    """Decide without a network."""
    mask = log.mask[i]
    if len(trader.targets):
        hold, target = step.hold_action(scene.levels, log.account[i]), trader.targets[log.row[i]]
        preferred = target if target >= 0 else hold
        action = preferred if mask[preferred] else hold if mask[hold] else flat_action(scene.levels)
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
    spare = np.empty(1, TERMS)
    for i in entries:
        _carry(scene, log, i, spare)


@compiled
def _note_all(log: Log, entries: np.ndarray, made: step.Decisions, blocked: np.ndarray) -> None:
    for k, i in enumerate(entries):
        note_decision(log, i, made.action[k], made.gate[k], made.values[k], blocked[k])


@compiled
def _follow_all(
    scene: Scene, trader: Trader, log: Log, entries: np.ndarray, blocked: np.ndarray
) -> None:
    scores = np.empty(len(scene.levels))
    for k, i in enumerate(entries):
        _follow(scene, trader, log, i, blocked[k], scores)
