"""The decision step: mask, observe, score, gate. Validation, the backtest and the server take it.

`mask` and `decide` work on a batch of accounts with any `Scorer`. The backtest of a perceptron
fuses the same scalar functions into one compiled loop, and a test holds the two equal.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from rllib_masked_trading.compiled import compiled, inlined
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.kernel.records import TERMS, Account, Bar, Terms, no_rates
from rllib_masked_trading.market.rules import hooks
from rllib_masked_trading.market.rules.blocking import MASK_FUNCTION, adds_exposure, blocked_by
from rllib_masked_trading.market.sim.observation import observe
from rllib_masked_trading.policy.decide.scoring import Scorer, choose

GATES = ("open", "held", "no_hold")
OPEN, HELD, NO_HOLD = range(len(GATES))


class Scene(NamedTuple):
    """All that a decision reads, beside its account and its row."""

    tape: np.ndarray  # BAR [bars]
    features: np.ndarray  # float32 [bars, width]
    levels: np.ndarray  # LEVEL [A]
    terms: np.ndarray  # TERMS: of any symbol, then of each that has its own
    observation_size: int
    rates: np.ndarray = no_rates()  # RATES [bars], or [0]


class Decisions(NamedTuple):
    """A row for each account. One whose mask is empty has no meaning."""

    action: np.ndarray  # [N]
    gate: np.ndarray  # [N], indexing GATES
    scores: np.ndarray  # [N, A]: the softmax over legal actions
    values: np.ndarray  # [N, A]: logits or Q-values, unmasked


def mask(
    scene: Scene,
    accounts: np.ndarray,
    rows: np.ndarray,
    function: hooks.Hook | None,
    columns: Mapping[str, np.ndarray],
) -> np.ndarray:
    """`[N, A]`: the rules, as bits, that block each action, the user's mask `function` included."""
    blocked = _mask_all(scene, accounts, rows)
    if function:
        closes = hooks.Closes(accounts, rows, scene.tape, columns, scene.terms, scene.rates)
        blocked |= MASK_FUNCTION * hooks.vetoes(function, closes, scene.levels)
    return blocked


def decide(
    scorer: Scorer,
    scene: Scene,
    accounts: np.ndarray,
    rows: np.ndarray,
    masks: np.ndarray,
    state: np.ndarray,
) -> Decisions:
    """Observe, score and gate. Moves the scorer's `state` (`[N, state_size]`) on, in place."""
    values = scorer.values(observe_all(scene, accounts, rows), masks, state)
    return _conclude_all(scene, accounts, rows, masks, values, scorer.temperature)


@inlined
def write_blocked(
    scene: Scene, account: Account, bar: Bar, terms: Terms, blocked: np.ndarray
) -> None:
    for action in range(len(scene.levels)):
        blocked[action] = blocked_by(account, bar, scene.levels[action], terms)


@inlined
def hold_action(levels: np.ndarray, account: Account) -> int:
    for action in range(len(levels)):
        if levels[action].value == account.level:
            return action
    return -1


@register_jitable
def conclude(
    scene: Scene,
    account: Account,
    bar: Bar,
    terms: Terms,
    legal: np.ndarray,
    values: np.ndarray,
    temperature: float,
    scores: np.ndarray,
) -> tuple[int, int]:
    """The best legal action, or a hold if it is unsure and adds exposure; and which of GATES."""
    best = choose(values, legal, temperature, scores)
    sure = scores[best] >= terms.min_confidence
    if sure or not adds_exposure(account, bar, scene.levels[best].value, terms):
        return best, OPEN
    hold = hold_action(scene.levels, account)
    return (hold, HELD) if legal[hold] else (best, NO_HOLD)


@compiled
def _mask_all(scene: Scene, accounts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    blocked, spare = np.empty((len(rows), len(scene.levels)), np.int64), np.empty(1, TERMS)
    for i, row in enumerate(rows):
        terms = terms_at(scene.terms, scene.rates, row, spare, 0)
        write_blocked(scene, accounts[i], scene.tape[row], terms, blocked[i])
    return blocked


@compiled
def observe_all(scene: Scene, accounts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    observations = np.empty((len(rows), scene.observation_size), np.float32)
    for i, row in enumerate(rows):
        observe(accounts[i], scene.tape[row], scene.features, row, scene.terms[0], observations[i])
    return observations


@compiled
def _conclude_all(
    scene: Scene,
    accounts: np.ndarray,
    rows: np.ndarray,
    masks: np.ndarray,
    values: np.ndarray,
    temperature: float,
) -> Decisions:
    actions, gates = np.zeros(len(rows), np.int64), np.full(len(rows), OPEN)
    scores, spare = np.zeros(masks.shape), np.empty(1, TERMS)
    for i, row in enumerate(rows):
        if masks[i].any():
            bar, terms = scene.tape[row], terms_at(scene.terms, scene.rates, row, spare, 0)
            actions[i], gates[i] = conclude(
                scene, accounts[i], bar, terms, masks[i], values[i], temperature, scores[i]
            )
    return Decisions(actions, gates, scores, values)
