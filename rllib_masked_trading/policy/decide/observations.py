"""Acting on an observation and a mask as an env gives them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError, UserError
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.masking.agents import beside_mask
from rllib_masked_trading.masking.checks import check_mask
from rllib_masked_trading.masking.parts import Choices, children_of
from rllib_masked_trading.masking.spaces import ACTION_MASK
from rllib_masked_trading.policy.decide.decision import Choice, CompositeChoice
from rllib_masked_trading.policy.decide.scoring import Scorer, score_batch
from rllib_masked_trading.policy.request.inputs import InputError, brief, read_floats, read_state
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.store import Tensors

STEP_TENSORS = {"reorder": ("order",), "standardise": ("mean", "deviation")}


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
        self.size = spaces.flatdim(self.space)
        shapes = {np.shape(array) for _, arrays in self.steps for array in arrays}
        if (self.size, self.layout.output_size) != (network.observation_size, network.actions) or (
            shapes - {(self.size,)}
        ):
            raise UserError("policy.json is damaged: its spaces misfit its network or its weights")

    def choose(self, observation: Any, mask: Any, state: Any, fingerprint: str) -> Choice:
        masks = [] if mask is None else [mask]
        keys = observation.keys() if isinstance(observation, Mapping) else set()
        if ACTION_MASK in keys and keys != children_of(self.space).keys():
            masks.append(observation[ACTION_MASK])
            observation = beside_mask(observation)
        row, legal = self.network_input(self.flat(observation)), self._legal(masks)
        memory = read_state(state, self._scorer.state_size)
        # Only a dueling head reads the mask, and that has Discrete actions.
        shown = legal if self.layout.is_flat else np.ones(self.layout.output_size, bool)
        actions, scores, values = score_batch(self._scorer, row[None], shown[None], memory[None])
        if not np.isfinite(values).all():
            raise InputError("observation", "is so large that the network overflows; scale it")
        rest: dict[str, Any] = {"fingerprint": fingerprint, "state": memory.tolist() or None}
        if self.layout.is_flat:
            q_values = values[0].tolist() if self._has_q_values else None
            confidence = float(scores.max())
            return Choice(
                actions.item(), legal.tolist(), scores[0].tolist(), confidence, q_values, **rest
            )
        columns, chances, confidence = _greedy(self.layout, values[0], legal)
        fit = {"rescale": self.continuous == "rescaled", "clip": self.continuous == "clipped"}
        action = self.layout.from_columns(columns, **fit)
        return CompositeChoice(action, legal.tolist(), chances.tolist(), confidence, None, **rest)

    def flat(self, observation: Any) -> np.ndarray:
        """As `gymnasium.spaces.flatten` gives it. The caller may have done that already."""
        if isinstance(self.space, spaces.Box) or not _is_flat(observation, self.size):
            return _flattened(self.space, observation, "observation")
        return read_floats("observation", observation, self.size)

    def network_input(self, flat: np.ndarray) -> np.ndarray:
        for step, arrays in self.steps:
            if step.kind == "reorder":
                flat = flat.take(arrays[0], mode="clip").astype(np.float32)
            else:
                limit = step.clip or np.inf
                flat = ((flat - arrays[0]) / arrays[1]).clip(-limit, limit).astype(step.dtype)
        return flat.astype(np.float32, copy=False)

    def _legal(self, masks: list[Any]) -> np.ndarray:
        """What every one of the masks allows."""
        if not masks:
            raise InputError("action_mask", "is missing")
        try:
            each = [check_mask(mask, self.layout, live=False, leading=()) for mask in masks]
        except MaskError as error:
            raise InputError("action_mask", f"{error!s:.200}") from None
        legal = np.logical_and.reduce(each)
        if not all(flags.any(-1).all() for _, flags in self.layout.flags(legal)):
            scope = "" if len(legal) == self.layout.choices[0].cells else " in each branch"
            raise InputError("action_mask", f"needs at least one true flag{scope}")
        return legal


def _is_flat(given: Any, size: int) -> bool:
    try:
        return np.ndim(given) > 0 and np.size(given) == size
    except ValueError:  # ragged
        return False


def _flattened(space: Any, given: Any, field: str) -> np.ndarray:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = zip(children_of(space).items(), _parts(space, given, field), strict=True)
        return np.concatenate(
            [_flattened(part, value, f"{field}.{key}") for (key, part), value in parts]
        )
    size = math.prod(space.shape)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        ready = read_floats(field, given, size)
        return np.ravel(given).astype(np.float64) if space.dtype == np.float64 else ready
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    start = np.ravel(space.start)
    try:
        index = np.asarray(given, np.float64).reshape(size) - start
    except (TypeError, ValueError, OverflowError):
        index = np.full(size, np.nan)
    if not ((index >= 0) & (index < sizes) & (index == index.round())).all():
        raise InputError(field, f"must be a value of {space!s:.100}, not {brief(given)}")
    one_hot = np.zeros(sizes.sum(), np.float32)
    one_hot[sizes.cumsum() - sizes + index.astype(np.int64)] = 1
    return one_hot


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


def _greedy(
    layout: ActionLayout, outputs: np.ndarray, legal: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """`MaskedDistribution.greedy` without torch: the action's columns, the probability of each
    flag of the mask, and that of the discrete part of the action."""
    flags, indices, means, chances, confidence = layout.flags(legal), [], [], [], 1.0
    pieces = np.split(outputs, np.cumsum(layout.output_sizes)[:-1])
    for part, piece in zip(layout.parts, pieces, strict=True):
        if not isinstance(part, Choices):
            means += piece[: part.size].tolist()
            continue
        for logits, allowed in zip(piece.reshape(part.repeats, -1), next(flags)[1], strict=True):
            joint, cell = np.ones(1), 0
            tables = np.split(logits, np.cumsum(part.tables)[:-1])
            for size, table in zip(part.sizes, tables, strict=True):
                leads_on = allowed.reshape(len(joint), size, -1).any(-1)
                masked = np.where(leads_on, table.reshape(-1, size), -np.inf)
                indices.append(masked[cell].argmax())
                cell, joint = cell * size + indices[-1], (joint[:, None] * _softmax(masked)).ravel()
            chances.append(joint)
            confidence *= float(joint[cell])
    return np.array(indices + means), np.concatenate(chances), confidence


def _softmax(masked: np.ndarray) -> np.ndarray:
    """Of each row. One that is all -inf gives zeros."""
    weights = np.exp(masked - np.nan_to_num(masked.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True).clip(min=1)
