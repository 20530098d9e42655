"""Acting on an observation and a mask as an env gives them."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.agents import beside_mask
from rllib_masked_trading.masking.checks import check_mask, make_playable
from rllib_masked_trading.masking.parts import Choices, children_of, shape_of
from rllib_masked_trading.masking.spaces import ACTION_MASK, flat_rows, without_mask
from rllib_masked_trading.policy.decide.decision import Choice, CompositeChoice
from rllib_masked_trading.policy.request.inputs import InputError, brief, read_floats, read_state
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.store import Tensors
from rllib_masked_trading.policy.scorers.scoring import Scored, Scorer, score_batch

STEP_TENSORS = {"reorder": ("order",), "standardise": ("mean", "deviation")}
MAX_ITEMS = 100_000  # that a set network is asked about
LOG_DEVIATION_LIMIT = 20.0  # as in `MaskedDistribution`
Rng = np.random.Generator | None  # with none, a choice is greedy


class EnvInterface:
    """A policy that stores no spaces takes a flat vector, and gives a Discrete action."""

    def __init__(self, manifest: Manifest, tensors: Tensors, scorer: Scorer) -> None:
        network, env = manifest.network, manifest.env
        self._scorer, self._has_q_values = scorer, network.algorithm == "dqn"
        self.space: spaces.Space = spaces.Box(-np.inf, np.inf, (network.observation_size,))
        self.layout = ActionLayout(spaces.Discrete(network.actions))
        self.continuous, self.steps = "raw", []
        if env:
            self.space, self.continuous = env.observation.build(), env.continuous
            self.layout = env.layout()
            for i, step in enumerate(env.steps):
                arrays = [
                    tensors.get(f"input.{i}.{name}", np.zeros(0))
                    for name in STEP_TENSORS[step.kind]
                ]
                self.steps.append((step, arrays))
        self.size, self._reads_items = spaces.flatdim(self.space), network.name == "set"
        shapes = {np.shape(array) for _, arrays in self.steps for array in arrays}
        if (self.size, self.layout.output_size) != (network.observation_size, network.actions) or (
            shapes - {(self.size,)}
        ):
            raise UserError(
                "policy.json is damaged: its spaces do not match its network or its weights"
            )

    def for_mask(self, flags: int) -> Self:
        """For so many actions, if the network reads any number of items. Or else itself."""
        if not (self._reads_items and self.space.shape):
            return self
        items, *features = self.space.shape
        count = items + flags - self.layout.mask_size
        if count == items or not 1 <= count <= MAX_ITEMS:
            return self
        other = copy.copy(self)
        other.space = spaces.Box(-np.inf, np.inf, (count, *features))
        other.size, other.layout = spaces.flatdim(other.space), ActionLayout(spaces.Discrete(flags))
        return other

    def choose(
        self, observation: Any, mask: Any, state: Any, fingerprint: str, rng: Rng = None
    ) -> Choice:
        own, row, legal = self.read(observation, mask)
        memory = read_state(state, self._scorer.state_size)
        actions, scores, values = own._score(row[None], legal[None], memory[None])
        rest: dict[str, Any] = {"fingerprint": fingerprint, "state": memory.tolist() or None}
        if self.layout.is_flat:
            q_values = values[0].tolist() if self._has_q_values else None
            action = _drawn(scores[0], rng) if rng else actions.item()
            confidence = float(scores[0, action])
            return Choice(action, legal.tolist(), scores[0].tolist(), confidence, q_values, **rest)
        columns, chances, confidence = _composite(self.layout, values[0], legal, rng)
        action = self._for_env(columns)
        return CompositeChoice(action, legal.tolist(), chances.tolist(), confidence, None, **rest)

    def choose_many(self, observations: Any, masks: Any, state: Any, rng: Rng) -> Any:
        """Batches as a vector env gives them, or lists with an entry for each env."""
        own, rows, legal = self._read_many(observations, masks)
        shape = len(rows), self._scorer.state_size
        if state is None:
            state = np.zeros(shape, np.float32)
        elif not (isinstance(state, np.ndarray) and (state.dtype, state.shape) == ("f4", shape)):
            raise InputError("state", f"must be a float32 array of shape {shape}")
        return own.actions(rows, legal, state, [rng] * len(rows))

    def actions(
        self, rows: np.ndarray, legal: np.ndarray, state: np.ndarray, rngs: Sequence[Rng]
    ) -> Any:
        """As a vector env takes them, from flat observations and masks that have been checked."""
        actions, scores, values = self._score(rows, legal, state)
        if self.layout.is_flat:
            for i, rng in enumerate(rngs):
                if rng:
                    actions[i] = _drawn(scores[i], rng)
            return actions
        each = [_composite(self.layout, *row)[0] for row in zip(values, legal, rngs, strict=True)]
        return self._for_env(np.array(each))

    def read(
        self, observation: Any, mask: Any, leading: tuple[int, ...] = ()
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        """The interface for their size, and both of them flat. A batch has a `leading` size."""
        masks = [] if mask is None else [mask]
        if self._holds_mask(observation):
            masks.append(observation[ACTION_MASK])
            is_dict = children_of(self.space).keys() == observation.keys() - {ACTION_MASK}
            observation = (beside_mask if is_dict else without_mask)(observation)
        own = self.for_mask((0, *shape_of(masks[0]))[-1]) if masks and self._reads_items else self
        return own, own.flat(observation, leading), own._legal(masks, leading)

    def flat(self, observation: Any, leading: tuple[int, ...] = ()) -> np.ndarray:
        """As `gymnasium.spaces.flatten` gives it. The caller may have done that already."""
        size = math.prod(leading) * self.size
        if not isinstance(self.space, spaces.Box) and _is_flat(observation, size, leading):
            return read_floats("observation", observation, size).reshape(*leading, -1)
        checked = _checked(self.space, observation, "observation", math.prod(leading))
        return flat_rows(self.space, checked, leading)

    def network_input(self, flat: np.ndarray) -> np.ndarray:
        for step, arrays in self.steps:
            if step.kind == "reorder":
                flat = flat.take(arrays[0], -1, mode="clip").astype(np.float32)
            else:
                limit = step.clip or np.inf
                flat = ((flat - arrays[0]) / arrays[1]).clip(-limit, limit).astype(step.dtype)
        return np.ascontiguousarray(flat, np.float32)

    def _holds_mask(self, observation: Any) -> bool:
        keys = observation.keys() if isinstance(observation, Mapping) else set()
        return ACTION_MASK in keys and keys != children_of(self.space).keys()

    def _read_many(self, observations: Any, masks: Any) -> tuple[Self, np.ndarray, np.ndarray]:
        if isinstance(observations, tuple) and not isinstance(self.space, spaces.Tuple):
            observations = list(observations)
        if not (count := _count(observations)):
            raise InputError("observations", "must be a batch of at least one")
        if not isinstance(observations, list):
            if isinstance(masks, list) and not self.layout.is_flat:  # a mask for each env
                masks = self.layout.nested_mask(np.array([self._legal([m], ()) for m in masks]))
            return self.read(observations, masks, (count,))
        if masks is not None and (isinstance(masks, Mapping) or _count(list(masks)) != count):
            raise InputError("masks", f"must be a list of {count}, as the observations are")
        each = []
        for i, observation in enumerate(observations):
            try:
                each.append(self.read(observation, None if masks is None else masks[i]))
            except InputError as error:
                raise InputError(error.field, f"{error.problem} (row {i})") from None
        owns, rows, legal = zip(*each, strict=True)
        if len({own.size for own in owns}) > 1:
            raise InputError("observations", "differ in size; ask once for each size")
        return owns[0], np.array(rows), np.array(legal)

    def _score(self, rows: np.ndarray, legal: np.ndarray, state: np.ndarray) -> Scored:
        # Only a dueling head reads the mask, and that has Discrete actions.
        shown = (
            legal if self.layout.is_flat else np.ones((len(rows), self.layout.output_size), bool)
        )
        scored = score_batch(self._scorer, self.network_input(rows), shown, state)
        if not np.isfinite(scored.values).all():
            raise InputError(
                "observation", "is not finite, or so large that the network overflows; scale it"
            )
        return scored

    def _for_env(self, columns: np.ndarray) -> Any:
        fit = {"rescale": self.continuous == "rescaled", "clip": self.continuous == "clipped"}
        return self.layout.from_columns(columns, **fit)

    def _legal(self, masks: list[Any], leading: tuple[int, ...]) -> np.ndarray:
        """What every one of the masks allows."""
        if not masks:
            raise InputError("action_mask", "is missing")
        try:
            each = [check_mask(mask, self.layout, live=False, leading=leading) for mask in masks]
        except MaskError as error:
            raise InputError("action_mask", f"{error!s:.200}") from None
        for own in () if self.layout.is_flat else each:
            make_playable(own, self.layout, live=np.asarray(own.any(-1)))
        legal = np.logical_and.reduce(each)
        if not all(flags.any(-1).all() for _, flags in self.layout.flags(legal)):
            scope = "" if len(legal) == self.layout.choices[0].cells else " in each branch"
            raise InputError("action_mask", f"needs at least one true flag{scope}")
        return legal


def _count(batch: Any) -> int:
    """The length of its first array, or of the list."""
    while isinstance(batch, Mapping | tuple) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return len(batch) if isinstance(batch, list) else (*shape_of(batch), 0)[0]


def _is_flat(given: Any, size: int, leading: tuple[int, ...]) -> bool:
    shape = () if leading and isinstance(given, tuple) else shape_of(given)  # a tuple is by part
    return len(shape) > len(leading) and math.prod(shape) == size


def _is_transposed(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    own, other = ([n for n in shape[-len(wanted) :] if n > 1] for shape in (given, wanted))
    return own != other and sorted(own) == sorted(other)


def _checked(space: Any, given: Any, field: str, rows: int) -> Any:
    """So many values of the space, with a flat array for each of its parts."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = zip(children_of(space).items(), _parts(space, given, field), strict=True)
        return {key: _checked(part, value, f"{field}.{key}", rows) for (key, part), value in parts}
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        ready = read_floats(field, given, rows * math.prod(space.shape))
        if len(space.shape) > 1 and _is_transposed(shape_of(given), space.shape):
            raise InputError(field, f"has its axes in another order than {space.shape}")
        return np.ravel(given).astype(np.float64) if space.dtype == np.float64 else ready
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    try:
        values = np.asarray(given, np.float64).reshape(rows, len(sizes))
    except (TypeError, ValueError, OverflowError):
        values = np.full((1, len(sizes)), np.nan)
    index = values - np.ravel(space.start)
    if not ((index >= 0) & (index < sizes) & (index == index.round())).all():
        raise InputError(field, f"must be a value of {space!s:.100}, not {brief(given)}")
    return values


def _parts(space: spaces.Dict | spaces.Tuple, given: Any, field: str) -> list[Any]:
    if isinstance(space, spaces.Tuple):
        listed = given.tolist() if isinstance(given, np.ndarray) else given
        if not isinstance(listed, tuple | list) or len(listed) != len(space):
            raise InputError(field, f"must be an array of {len(space)} parts")
        return list(listed)
    keys = [str(key) for key in space]  # as JSON has them
    named = {str(k): part for k, part in given.items()} if isinstance(given, Mapping) else {}
    if named.keys() != set(keys):
        raise InputError(field, f"must be an object with the keys {keys!s:.200}")
    return [named[key] for key in keys]


def _drawn(chances: np.ndarray, rng: np.random.Generator) -> int:
    """Never one whose chance is 0."""
    total = chances.cumsum()
    return int(total.searchsorted((1 - rng.random()) * total[-1]))


def _composite(
    layout: ActionLayout, outputs: np.ndarray, legal: np.ndarray, rng: Rng
) -> tuple[np.ndarray, np.ndarray, float]:
    """`MaskedDistribution`'s `greedy` or `sample`, without torch: the action's columns, the
    probability of each flag of the mask, and that of the discrete part of the action."""
    flags, indices, means, chances, confidence = layout.flags(legal), [], [], [], 1.0
    pieces = np.split(outputs, np.cumsum(layout.output_sizes)[:-1])
    for part, piece in zip(layout.parts, pieces, strict=True):
        if not isinstance(part, Choices):
            mean, log_deviation = np.split(piece, 2)
            deviation = np.exp(log_deviation.clip(-LOG_DEVIATION_LIMIT, LOG_DEVIATION_LIMIT))
            means += (rng.normal(mean, deviation) if rng else mean).tolist()
            continue
        for logits, allowed in zip(piece.reshape(part.repeats, -1), next(flags)[1], strict=True):
            joint, cell = np.ones(1), 0
            tables = np.split(logits, np.cumsum(part.tables)[:-1])
            for size, table in zip(part.sizes, tables, strict=True):
                leads_on = allowed.reshape(len(joint), size, -1).any(-1)
                masked = np.where(leads_on, table.reshape(-1, size), -np.inf)
                given = _softmax(masked)
                indices.append(_drawn(given[cell], rng) if rng else masked[cell].argmax())
                cell, joint = cell * size + indices[-1], (joint[:, None] * given).ravel()
            chances.append(joint)
            confidence *= float(joint[cell])
    return np.array(indices + means), np.concatenate(chances), confidence


def _softmax(masked: np.ndarray) -> np.ndarray:
    """Of each row. One that is all -inf gives zeros."""
    weights = np.exp(masked - np.nan_to_num(masked.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True).clip(min=1)
