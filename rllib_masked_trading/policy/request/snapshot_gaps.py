"""Whether a decision rests on what a broker's snapshot left out.

The policy observes when a position was entered and at what price, and a book's drawdown. It is
asked again with a spread of the values that those could have, and must give the same target.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rllib_masked_trading.policy.request.inputs import InputError, Where
from rllib_masked_trading.policy.request.loaded import LoadedPolicy

AGES = (1, 2, 4, 8, 16, 40, 160)  # in bars
MOVES = (-3, -1.5, -0.5, 0, 0.5, 1.5, 3)  # since the entry, in standard deviations
DRAWDOWNS = (0, 0.03, 0.1, 0.3)
_TRIALS = np.array(list(itertools.product(AGES, MOVES)))
_STRIDE = 17  # through the trials, from one name to the next, so that a book's names differ

Unknown = Mapping[str, str]  # where in the request each field that was guessed belongs


def doubts(
    policy: LoadedPolicy,
    accounts: np.ndarray,
    closes: np.ndarray,
    unknown: Sequence[Unknown],
    decide: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """bool `[N]`: whether other values of the `unknown` fields change each account's action."""
    assert policy.manifest.data
    if policy.scorer.state_size:  # it would remember the guess, and act on it later
        return np.array([bool(fields) for fields in unknown])
    no_age, no_price, no_peak = (
        np.array([field in fields for fields in unknown])
        for field in ("bars_in_position", "entry_price", "peak_equity")
    )
    actions, differs = decide(accounts), np.zeros(len(accounts), bool)
    offsets = _STRIDE * np.arange(len(accounts))
    for trial in range(len(_TRIALS)):
        ages, moves = _TRIALS[(trial + offsets) % len(_TRIALS)].T
        other = accounts.copy()
        other["bars_in_position"][no_age] = np.maximum(ages, accounts["bars_held"])[no_age]
        spread = policy.manifest.data.volatility * np.sqrt(other["bars_in_position"])
        other["entry_price"][no_price] = (closes * np.exp(-(moves * spread).clip(-5, 5)))[no_price]
        other["peak_equity"] /= 1 - DRAWDOWNS[trial % len(DRAWDOWNS)] * no_peak.any()
        differs |= decide(other) != actions
    return differs


def refusal(unknown: Unknown, where: Where) -> InputError:
    first, *others = unknown.values()
    return InputError(
        first,
        f"is missing, and here the policy's decision depends on the position's history; add it"
        f"{''.join(f', and {field}' for field in others)}, or keep the state with a "
        f"Live{where.title()}",
    )
