"""The `rng` that a compiled env draws from. It gives the same numbers in Python, on the CPU and in
CUDA, and its whole state is four words."""

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numba.core.typing.collections  # so that a named tuple's own fields come before our methods
import numba.extending
import numpy as np

WORDS = 4
_LOW_32_BITS = 0xFFFFFFFF


def seed_words(seed: np.random.SeedSequence, count: int) -> np.ndarray:
    return seed.generate_state(count * WORDS).reshape(count, WORDS)


class Random(NamedTuple):
    """The methods are those of NumPy's `Generator`, for one number at a time."""

    words: np.ndarray  # 32 bits in each, so that no sum overflows

    def bits(self) -> int:
        """32 of them, by Doty-Humphrey's Small Fast Chaotic generator."""
        words = self.words
        a, b, c, count = words[0], words[1], words[2], words[3]
        result = (a + b + count) & _LOW_32_BITS
        words[0] = b ^ (b >> 9)
        words[1] = (c + (c << 3)) & _LOW_32_BITS
        words[2] = ((c << 21 | c >> 11) + result) & _LOW_32_BITS
        words[3] = (count + 1) & _LOW_32_BITS
        return result

    def random(self) -> float:
        return ((self.bits() >> 5) * 2**26 + (self.bits() >> 6)) / 2.0**53

    def integers(self, low: int, high: int | None = None) -> int:
        first, count = (0, low) if high is None else (low, high - low)
        if count < 1:
            raise ValueError("rng.integers was given an empty range")
        return first + int(self.random() * count)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + self.random() * (high - low)

    def exponential(self, scale: float = 1.0) -> float:
        return -scale * math.log(1 - self.random())

    def standard_normal(self) -> float:
        return math.sqrt(self.exponential(2.0)) * math.cos(2 * math.pi * self.random())

    def normal(self, loc: float = 0.0, scale: float = 1.0) -> float:
        return loc + scale * self.standard_normal()

    def shuffle(self, values: np.ndarray) -> None:
        """An array of one dimension, in place."""
        for i in range(len(values) - 1, 0, -1):
            j = self.integers(i + 1)
            values[i], values[j] = values[j] + 0, values[i] + 0  # numbers, never views of rows


METHODS = ("random", "integers", "uniform", "exponential", "standard_normal", "normal", "shuffle")


def declare_methods(extending: ModuleType) -> None:
    """To a target's `extending` module. CUDA does not read the CPU's."""
    for name in ("bits", *METHODS):
        extending.overload_method(numba.types.BaseNamedTuple, name)(_of_random(name))


def _of_random(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(Random, name))  # Numba reads the defaults from here
    def pick(*types: Any, **named: Any) -> Any:
        return getattr(Random, name) if types[0].instance_class is Random else None

    return pick


declare_methods(numba.extending)
