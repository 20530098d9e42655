"""The sequences that PPO and A2C train a recurrent network on."""

from typing import NamedTuple

import torch
from torch import Tensor

from rllib_masked_trading.envs.source import is_step
from rllib_masked_trading.learning.rollout.batch import Rollout


class Sequences(NamedTuple):
    """M runs of steps, one after another among the rows. None crosses episodes."""

    length: Tensor  # [M]
    state: Tensor  # [M, S], as it was stored before the first step


class Padded(NamedTuple):
    """The same, side by side."""

    rows: Tensor  # [L, M]: the row at each step. A short sequence repeats its last
    real: Tensor  # [L, M]: whether a step is no such repeat
    state: Tensor  # [M, S]


def cut(rollout: Rollout, length: int) -> Sequences:
    """Sequences of up to `length` steps, over the rollout's real steps taken env by env."""
    real = is_step(rollout.action)
    first = (rollout.ended | ~real).roll(1, 0)
    first[::length] = True
    first &= real
    sequence = first.T[real.T].cumsum(0) - 1
    env, step = first.T.nonzero().T
    return Sequences(torch.bincount(sequence), rollout.state[step, env])


def pad(sequences: Sequences) -> Padded:
    length, state = sequences
    step = torch.arange(max(length.tolist(), default=1), device=length.device).unsqueeze(1)
    return Padded(length.cumsum(0) - length + step.minimum(length - 1), step < length, state)
