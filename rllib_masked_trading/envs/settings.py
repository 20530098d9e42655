"""The `env` section of an experiment, and the defaults that suit an env that is no market."""

import json
from typing import Any, ClassVar

from pydantic import Field, field_validator

from rllib_masked_trading.settings import Flat, Section, with_numbers

# Where they differ from those for markets: for every algorithm, then for each.
ENV_DEFAULTS: dict[str, dict[str, Any]] = {
    "all": {"gamma": 0.99, "gae_lambda": 0.95, "input_decay": 0.0},
    "ppo": {"lr": 3e-3, "minibatch_size": 256, "rollout_length": 32, "entropy_coeff": 0.03},
    "a2c": {},
    "dqn": {"lr": 1e-3, "epsilon_end": 0.02, "replay_capacity": 100_000},
}
ENV_RUN_DEFAULTS: dict[str, Any] = {"envs": 32, "metric": "total_return"}
# In their place with `network: set`, whose episodes build one solution, item by item.
_SET_POLICY = {"gamma": 0.999, "lr": 8e-3, "lr_final_share": 0.01, "muon": True}
SET_DEFAULTS: dict[str, dict[str, Any]] = {
    "all": {"hidden": (64,)},
    "ppo": _SET_POLICY | {"epochs": 1, "rollout_length": 64, "entropy_coeff": 0.01},
    "a2c": _SET_POLICY | {"rollout_length": 8},
    "dqn": {},
}
SET_RUN_DEFAULTS: dict[str, Any] = {"envs": 128}


def env_defaults(algorithm: str, network: str | type, steps: int) -> tuple[Flat, Flat]:
    """Of the `algorithm` section, and of `run`, for a run of so many `steps`."""
    own = ENV_DEFAULTS["all"] | ENV_DEFAULTS[algorithm]
    if network != "set":
        return own, ENV_RUN_DEFAULTS
    own |= SET_DEFAULTS["all"] | SET_DEFAULTS[algorithm]
    own["entropy_floor"] = ((0.0, 0.5), (float(steps), 0.25))
    own["minibatch_size"] = min(max(steps // 2000, 256), 4096)  # a short run needs enough of them
    return own, ENV_RUN_DEFAULTS | SET_RUN_DEFAULTS


class EnvSettings(Section):
    """Takes the place of `data`, `account`, `rules` and `walk_forward`: see [envs](envs.md)."""

    ADDED: ClassVar[Flat] = {"whole_episodes": False}

    name: str = Field(min_length=1, max_length=500)
    """A Gymnasium id, or a class or function of yours as `module:name`."""
    config: dict[str, Any] = Field(default={})
    """The env's keyword arguments, or the single dict that an env written for RLlib takes."""
    episodes: int = Field(100, ge=1, le=100_000)
    """The number of greedy episodes in each validation and in the test. A deterministic env runs
    only one."""
    max_steps: int | None = Field(None, ge=1, le=10**9)
    """The step at which those episodes are truncated. It is required if episodes never end."""
    whole_episodes: bool = True
    """If false, those episodes are truncated at 1,000 steps when there is no `max_steps` and the
    env has no time limit."""

    @field_validator("config", mode="before")
    @classmethod
    def _as_saved(cls, config: Any) -> Any:
        """So that a resumed or submitted run gives the env the same arguments."""
        try:
            return json.loads(json.dumps(with_numbers(config or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ValueError(f"give only numbers, text, lists and mappings ({error})") from None
