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
    rows: Tensor  # [L, M]: the row at each step. A short sequence repeats its last
    real: Tensor  # [R]: where, among those L × M, the steps are that are no repeat


def cut(rollout: Rollout, length: int) -> Sequences:
    """Sequences of up to `length` steps, over the rollout's real steps taken env by env."""
    real = is_step(rollout.action)
    first = (rollout.ended | ~real).roll(1, 0)
    first[::length] = True
    first &= real
    sequence = first.T[real.T].cumsum(0) - 1
    return Sequences(torch.bincount(sequence), rollout.state[:-1].transpose(0, 1)[first.T])


def pad(sequences: Sequences, chosen: Tensor) -> Padded:
    start = (sequences.length.cumsum(0) - sequences.length)[chosen]
    length = sequences.length[chosen]
    step = torch.arange(int(length.max()), device=length.device).unsqueeze(1)
    return Padded(start + step.minimum(length - 1), (step < length).flatten().nonzero()[:, 0])
