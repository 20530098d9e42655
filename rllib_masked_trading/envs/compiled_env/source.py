"""Many copies of a `CompiledEnv`, as a source for the collector."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rllib_masked_trading.envs.compiled_env import step
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.draws import seed_words
from rllib_masked_trading.envs.compiled_env.errors import run_error
from rllib_masked_trading.envs.compiled_env.program import program_of
from rllib_masked_trading.envs.compiled_env.step import EPISODES, FAULT, START, SUMS, Arguments
from rllib_masked_trading.envs.source import CompiledStep, Source, Step, new_step
from rllib_masked_trading.errors import MaskError, UserError

SEARCH_STEPS = 2000  # of uncompiled random play, for the line at which compiled code failed


class CompiledEnvs(Source):
    def __init__(
        self,
        definition: Definition,
        count: int,
        seed: np.random.SeedSequence,
        restarts: bool = True,
        compiles: bool = True,
    ) -> None:
        self.definition, self._compiles = definition, compiles
        self._program = program_of(definition, compiles)
        self.slots = np.zeros((count, 1), definition.slot)
        self._words = self.slots.view(np.int64)
        self._tally = np.zeros((count, SUMS + len(definition.reported)))
        self._starts = np.full(count, START)
        rest = definition.constants, definition.max_steps, restarts
        self.arguments = tuple(Arguments(self.slots, self._words, self._tally, *rest))
        self.seed(seed)

    def seed(self, seed: np.random.SeedSequence) -> None:
        self.slots["random"][:, 0] = seed_words(seed, len(self.slots))

    def numbers(self, index: int) -> dict[str, Any]:
        """The reported fields of that env, as they are now."""
        state = self.slots["state"][index, 0]
        return {name: state[name].item() for name in self.definition.reported}

    def new_step(self) -> Step:
        slot = self.definition.slot
        return new_step(len(self.slots), math.prod(slot["observation"].shape), *slot["mask"].shape)

    def reset(self, out: Step) -> None:
        with self.checking():
            self.advance(self._starts, out.mask, out)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        self._program.run(self.arguments, actions, tuple(out))

    def compiled_step(self) -> CompiledStep | None:
        return self._program.step if self._compiles else None

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        try:
            with self._program.compiling():
                yield
        except UserError:
            raise
        except Exception as error:
            if not self._compiles:
                raise run_error(error, self._program.codes) from error
            self._play_uncompiled()  # compiled code knows no lines
            if str(error) != "index is out of bounds":
                raise
            raise UserError(
                "the env used an index that is out of bounds, in a state that random actions "
                "seldom reach; run again with NUMBA_DISABLE_JIT=1 to see the line"
            ) from error
        if (faults := self._read(self._tally)[:, FAULT]).any():
            raise _fault(int(faults.max()))

    def episode_numbers(self) -> dict[str, tuple[float, int]]:
        if not self.definition.reported:
            return {}
        totals = self._read(self._tally).sum(0)
        self._tally[:, EPISODES:] = 0
        self._write(self._tally)
        sums = zip(self.definition.reported, totals[SUMS:].tolist(), strict=True)
        return {name: (total, int(totals[EPISODES])) for name, total in sums if totals[EPISODES]}

    def get_state(self) -> dict[str, Any]:
        self._read(self._words)
        return {name: array.copy() for name, array in self._fields().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        fields = self._fields()
        then, now = ({(k, a.dtype, a.shape) for k, a in each.items()} for each in (state, fields))
        if changed := sorted({name for name, _, _ in then ^ now}):
            raise UserError(
                f"the env's state is not what it was in the checkpoint ({', '.join(changed)}); put "
                "it back as it was, or start a new run from these weights with --from"
            )
        for name, array in fields.items():
            array[:] = state[name]
        self._write(self._words)

    def _fields(self) -> dict[str, np.ndarray]:
        """By name, so that a checkpoint does not depend on where they lie."""
        slots = self.slots[:, 0]
        own = {"steps": slots["steps"], "random": slots["random"]}
        return own | dict(_leaves(slots["state"], "state"))

    def _read(self, array: np.ndarray) -> np.ndarray:
        """For a device, to bring the host's copy up to date."""
        return array

    def _write(self, array: np.ndarray) -> None:
        """For a device, to take the host's copy."""

    def _play_uncompiled(self) -> None:
        envs = CompiledEnvs(self.definition, 1, np.random.SeedSequence(0), compiles=False)
        out, rng = envs.new_step(), np.random.default_rng(0)
        envs.reset(out)
        for _ in range(SEARCH_STEPS):
            with envs.checking():
                envs.advance(rng.choice(np.flatnonzero(out.mask), 1), out.mask, out)


def _leaves(array: np.ndarray, path: str) -> Iterator[tuple[str, np.ndarray]]:
    if not array.dtype.names:
        yield path, array
    for name in array.dtype.names or ():
        yield from _leaves(array[name], f"{path}.{name}")


def _fault(kind: int) -> UserError:
    if kind == step.EMPTY_MASK:
        return MaskError(
            "The action mask is empty on a live step. In `observe`, keep one action legal, such as "
            "a no-op, or end the episode in `advance`."
        )
    what = "`advance` gave a reward" if kind == step.BAD_REWARD else "`observe` wrote a value"
    return UserError(f"the env's {what} that is not finite")
