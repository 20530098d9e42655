"""Random numbers for the CPU, several times as quick as torch's.

Each call takes one seed from a torch generator, which so remains all the state that there is.
"""

import numpy as np
import torch

from rllib_masked_trading.compiled import compiled, inlined


def uniform(count: int, generator: torch.Generator) -> np.ndarray:
    """Float32 in (0, 1)."""
    return _uniform(count, _seed(generator))


def permutation(count: int, generator: torch.Generator) -> np.ndarray:
    return _permutation(count, _seed(generator))


def _seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator))


@inlined
def _bits(seed: int, index: int) -> np.uint64:
    """The top 32 of that draw of SplitMix64 (Steele et al. 2014)."""
    z = np.uint64(seed) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z >> np.uint64(32)


@compiled
def _uniform(count: int, seed: int) -> np.ndarray:
    values = np.empty(count, np.float32)
    for i in range(count):
        odd = np.int32(_bits(seed, i) >> np.uint64(8)) | np.int32(1)
        values[i] = np.float32(odd) * np.float32(2**-24)
    return values


@compiled
def _permutation(count: int, seed: int) -> np.ndarray:
    """Fisher and Yates's shuffle, as the places are filled."""
    order = np.empty(count, np.int64)
    for i in range(count):
        other = _bits(seed, i) * np.uint64(i + 1) >> np.uint64(32)
        order[i] = order[other]
        order[other] = i
    return order
