"""The passes of a perceptron or of a set network, so that one compiled loss serves both. Which of
them it is, is settled as the loss is compiled."""

from typing import Any

import numpy as np
from numba import types

from rllib_masked_trading.compiled import inlined_for
from rllib_masked_trading.networks.fused.passes import backward_block, forward_block
from rllib_masked_trading.networks.fused.sets import backward_sets, forward_sets, set_passes
from rllib_masked_trading.networks.fused.workspace import Passes


def passes_of(given: tuple) -> Any:
    """From the plain tuple. Either kind has `outputs`."""
    raise NotImplementedError("only compiled code calls it")


def forward(passes: Any, features: np.ndarray, rows: np.ndarray, first: int) -> int:
    """Fill `outputs` for a block of `rows` from `first`, and return how many it took."""
    raise NotImplementedError("only compiled code calls it")


def backward(passes: Any, count: int) -> None:
    raise NotImplementedError("only compiled code calls it")


@inlined_for(passes_of)
def _passes_of(given: Any) -> Any:
    if isinstance(given[0], types.Array):
        return lambda given: Passes(*given)
    return lambda given: set_passes(given)


@inlined_for(forward)
def _forward(passes: Any, features: Any, rows: Any, first: Any) -> Any:
    if passes.instance_class is Passes:
        return lambda passes, features, rows, first: forward_block(passes, features, rows, first)
    return lambda passes, features, rows, first: forward_sets(passes, features, rows, first)


@inlined_for(backward)
def _backward(passes: Any, count: Any) -> Any:
    if passes.instance_class is Passes:
        return lambda passes, count: backward_block(passes, count)
    return lambda passes, count: backward_sets(passes, count)
