"""`Source`, the one thing that a rollout steps, and the arrays that it writes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from rllib_masked_trading.compiled import inlined

# Some vector envs can reset a sub-env only by spending a call of `step` on it. That call is no
# step: its place holds this in `action`, which no env accepts, and learners leave it out.
NO_STEP = -1


def is_step(action: Any, leading: int = 2) -> Any:
    """`[T, N]`, or as many `leading` dimensions. An action's first column is always discrete."""
    return (action if action.ndim == leading else action[..., 0]) != NO_STEP


class Step(NamedTuple):
    """Where a step writes, with a row for each name of each env. A new column goes here, in
    `new_step` and in `step_at`.

    An env that ended and restarted shows its new episode in `observation` and `mask`, and the old
    one's end in `final_observation` and `final_mask`.
    """

    observation: np.ndarray
    mask: np.ndarray
    label: np.ndarray  # of `observation`, for the forecaster; NaN where there is none
    guide: np.ndarray  # of `observation`, if the source is `guided`: see `learning.guidance`
    reward: np.ndarray
    raw_reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observation: np.ndarray
    final_mask: np.ndarray


def new_step(rows: int, observation_size: int, actions: int, guided: bool = False) -> Step:
    """With rewards in full precision."""
    return Step(
        observation=np.zeros((rows, observation_size), np.float32),
        mask=np.zeros((rows, actions), bool),
        label=np.zeros(rows, np.float32),
        guide=np.zeros((rows, actions * guided), np.float32),
        reward=np.zeros(rows),
        raw_reward=np.zeros(rows),
        terminated=np.zeros(rows, bool),
        truncated=np.zeros(rows, bool),
        final_observation=np.zeros((rows, observation_size), np.float32),
        final_mask=np.zeros((rows, actions), bool),
    )


@inlined
def step_at(steps: Step, t: int) -> Step:
    """Where step `t` writes, of columns that have time in front. What it shows is the next's."""
    return Step(
        steps.observation[t + 1], steps.mask[t + 1], steps.label[t + 1], steps.guide[t + 1],
        steps.reward[t], steps.raw_reward[t], steps.terminated[t], steps.truncated[t],
        steps.final_observation[t], steps.final_mask[t],
    )  # fmt: skip


class Windows(NamedTuple):
    """Says that each observation begins with a window on a table of features, `[bars, width]`."""

    size: int  # values in the window
    width: int
    bars: int
    checksum: int  # of the table


class CompiledStep(NamedTuple):
    """A source's methods for one env, as `inlined` functions that a compiled rollout takes in.

    Each takes the source's arguments and the env's index, then the arrays of all envs. Different
    envs may be stepped at once, on different threads.
    """

    advance: Callable[..., None]  # (arguments, env, actions, out)
    choose: Callable[..., None] | None = None  # (arguments, env, preference, greedy, actions, mask)
    locate: Callable[..., None] | None = None  # (arguments, env, rows)


class Source(Protocol):
    """A vector of envs that writes into the caller's arrays. A subclass needs only `reset` and
    `advance`."""

    on_device: bool = False  # if so, no method but those for its state may make the host wait
    names: int = 1  # each env has this many rows, side by side
    joint: bool = False  # an env's rows narrow each other's masks, and so it must `choose`
    guided: bool = False  # it writes what each action gives up against the best, as 0 or less
    unused_inputs: tuple[int, ...] = ()  # of the observation, on which no best action depends
    arguments: tuple = ()  # for its `compiled_step`

    def reset(self, out: Step) -> None: ...

    def advance(self, actions: Any, mask: Any, out: Step) -> None:
        """Step, and restart the envs that end. It may overwrite an action with NO_STEP."""
        ...

    def choose(self, preference: Any, greedy: bool, actions: Any, mask: Any) -> None:
        """If `joint`: write each row's legal action of the highest float64 `preference [rows, A]`,
        and narrow its `mask` to what was legal at its turn."""
        return None

    def compiled_step(self) -> CompiledStep | None:
        """None if a step needs Python."""
        return None

    def checking(self) -> AbstractContextManager[None]:
        """Goes round any number of steps, and raises what their compiled code could not."""
        return nullcontext()

    def windows(self) -> Windows | None:
        return None

    def locate(self, rows: Any) -> None:
        """If it has `windows`: write the bar at which each ends."""
        return None

    def episode_numbers(self) -> dict[str, tuple[float, int]]:
        """Of each number that episodes have ended with since the last call, its sum and count."""
        return {}

    def view(self, tensor: Any) -> Any:
        """The tensor's own memory, as the other methods take it."""
        return tensor.numpy()

    def get_state(self) -> dict[str, Any]:
        """Empty if its envs cannot be saved."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        return None

    def close(self) -> None:
        return None
