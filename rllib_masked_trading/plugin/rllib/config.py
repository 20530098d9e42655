"""RLlib's config, holding the `algorithm` settings as attributes that Tune can search."""

import dataclasses
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module import RLModuleSpec

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.learning.settings import SHARES_OF_RUN, AlgorithmSettings
from rllib_masked_trading.market.settings import RewardSettings
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.rllib.envs import DEFAULTS_VERSION, TRADING_ENVS
from rllib_masked_trading.plugin.rllib.modules import ArrayModule, ArrayPolicyModule, ArrayQModule
from rllib_masked_trading.plugin.settings import RunSettings, bundle

# Where RLlib has its own name for a setting, the attribute has that name. `training` takes both.
RLLIB_NAMES = {
    "rollout_length": "rollout_fragment_length",
    "epochs": "num_epochs",
    "gae_lambda": "lambda_",
    "double": "double_q",
    "atoms": "num_atoms",
    "warmup_steps": "num_steps_sampled_before_learning_starts",
}
ATTRIBUTES = {key: RLLIB_NAMES.get(key, key) for key in AlgorithmSettings.model_fields}
del ATTRIBUTES["name"]
EXTRAS = (
    *("total_steps", "iteration_steps", "reward_scale", "reward_clamp", "torch_threads"),
    *("workers", "gpus_per_worker"),
)
UNSET = tuple(SHARES_OF_RUN)  # None until the user sets them, as their defaults follow other keys
ITERATION_STEPS = 16_384
MODEL_KEYS = {"fcnet_hiddens": "hidden", "fcnet_activation": "activation"}


class ArrayConfig(AlgorithmConfig):
    algorithm_name: ClassVar[str]
    bfloat16 = False  # for a config that was pickled before it had this

    def __init__(self, algo_class: type | None = None) -> None:
        super().__init__(algo_class=algo_class)
        defaults = AlgorithmSettings.parse({"name": self.algorithm_name}).model_dump()
        for key, attribute in ATTRIBUTES.items():
            setattr(self, attribute, None if key in UNSET else defaults[key])
        self.gamma, self.input_decay = 0.99, 0.0  # for any env; an experiment's are for markets
        if self.algorithm_name == "a2c":
            self.rollout_fragment_length = "auto"  # since it is longer for a recurrent network
        self.observation_window: dict[str, int] | None = None  # the algorithm reads it off the env
        self.total_steps = 1_000_000  # where the schedules end
        self.iteration_steps = ITERATION_STEPS  # sampled by one `train()`, at least
        self.reward_scale: float | None = None  # the trading env's own, or else 1
        self.reward_clamp: dict[str, Any] | None = None  # the `clamp*` keys of `reward`
        self.torch_threads: int | None = None
        self.workers, self.gpus_per_worker = 0, 0.0  # actors that both sample and learn
        self.defaults_version = DEFAULTS_VERSION  # of the trading env, for a checkpoint to keep

        self.num_env_runners, self.num_envs_per_env_runner = 0, 64
        self.train_batch_size = None
        self.evaluation_config = {"explore": False}
        self.log_sys_usage = False
        self.metrics_num_episodes_for_smoothing: int | None = None  # those of the iteration
        self.sample_timeout_s = 300
        self.env_runner_health_probe_timeout_s = 0.05  # a lost runner must not hold up the rest
        self.broadcast_env_runner_states = self.merge_env_runner_states = False

    def update_from_dict(self, config_dict: dict[str, Any]) -> Self:
        """A dict for Tune may use either name of a setting, as `training` may."""
        return super().update_from_dict({ATTRIBUTES.get(k, k): v for k, v in config_dict.items()})

    def training(self, **settings: Any) -> Self:
        """Takes the keys of an experiment's `algorithm` section, and RLlib's names for them."""
        own = {*ATTRIBUTES.values(), *EXTRAS}
        for key, value in settings.items():
            if ATTRIBUTES.get(key, key) in own:
                setattr(self, ATTRIBUTES.get(key, key), value)
            elif key in ("train_batch_size", "train_batch_size_per_learner"):
                super().training(**{key: value})
            elif key in ("model", "optimizer") and value == getattr(self, key):
                pass  # RLlib hands back its own defaults when it makes a config from a dict
            else:
                AlgorithmSettings.parse({key: value}, f"{type(self).__name__}.training")
                raise UserError(f"{type(self).__name__}.training does not take {key}")
        return self

    def algorithm_settings(self) -> AlgorithmSettings:
        values = {key: getattr(self, attribute) for key, attribute in ATTRIBUTES.items()}
        values = {k: _plain(v) for k, v in values.items() if v is not None or k not in UNSET}
        if values["rollout_length"] == "auto":
            del values["rollout_length"]
        if self.algorithm_name == "dqn":
            values["batch_size"] = self._batch_size() or values["batch_size"]
        for key, value in ({} if self.has_own_module else self._model_keys()).items():
            if key not in MODEL_KEYS:
                raise UserError(
                    f"{type(self).__name__}'s model_config takes only {' and '.join(MODEL_KEYS)}; "
                    f"for {key}, set training(network=...), or use add_masking on a stock config"
                )
            own = MODEL_KEYS[key]
            if values[own] not in (value, AlgorithmSettings.model_fields[own].default):
                raise UserError(f"{own} and model_config's {key} differ; give one of them")
            values[own] = value
        values["name"] = self.algorithm_name
        return AlgorithmSettings.parse(values, type(self).__name__).fitted(int(self.total_steps))

    def reward_bounds(self) -> tuple[float, float] | None:
        """The lowest and the highest reward that `clip_rewards` lets through."""
        match self.clip_rewards:
            case None | False:
                return None
            case Real() as size if float(size) > 0:
                return -float(size), float(size)
            case (Real() as low, Real() as high) if float(low) < float(high):
                return float(low), float(high)
        raise UserError(
            "clip_rewards takes True for the sign, a size above 0, or (low, high), not "
            f"{self.clip_rewards!r:.80}"
        )

    def reward_settings(self) -> RewardSettings:
        given = self.env_config.get("reward") if self.env in TRADING_ENVS else None
        return RewardSettings.parse(self.reward_clamp or given, "reward")

    @property
    def sampling_processes(self) -> int:
        return self.workers or self.num_env_runners or 1

    @property
    def remote_learners(self) -> int:
        """A worker is a remote learner that samples for itself."""
        return self.workers or self.num_learners

    @property
    def learning_processes(self) -> int:
        return self.remote_learners or 1

    def learner_bundle(self) -> dict[str, float]:
        """The resources of each remote learner."""
        if self.workers:
            return bundle(self.gpus_per_worker)
        cpus, gpus = self.num_cpus_per_learner, self.num_gpus_per_learner
        own = {"CPU": int(not gpus) if cpus == "auto" else cpus, "GPU": gpus}
        return own | (self.custom_resources_per_learner or {})

    def rollout_length(self, envs: int) -> int:
        """For PPO and A2C, RLlib's train batch size decides it, if one was given."""
        if self.algorithm_name != "dqn" and (batch := self._batch_size()):
            return -(-batch // (envs * self.sampling_processes))
        return self.algorithm_settings().rollout_length

    def _batch_size(self) -> int | None:
        each = ray_private.given(self).train_batch_size_per_learner
        return each * self.learning_processes if each else self.train_batch_size

    @property
    def train_batch_size_per_learner(self) -> int:
        """RLlib's checks read it; `training` sets it."""
        envs = self.num_envs_per_env_runner
        steps = self.rollout_length(envs) * envs * self.sampling_processes
        return max(steps // self.learning_processes, 1)

    @train_batch_size_per_learner.setter
    def train_batch_size_per_learner(self, size: int) -> None:
        AlgorithmConfig.train_batch_size_per_learner.fset(self, size)

    @property
    def model_config(self) -> dict[str, Any]:
        settings = self.algorithm_settings()
        if not self.has_own_module:
            own = {"seed": self.seed or 0, "window": self.observation_window}
            return {"algorithm": settings.model_dump(), **own}
        # Under RLlib's names, which its catalogs read.
        values = {"fcnet_hiddens": list(settings.hidden), "fcnet_activation": settings.activation}
        return values | rainbow_keys(settings) | self._model_keys()

    @property
    def rl_module_spec(self) -> RLModuleSpec:
        """A dataclass's defaults must not take the place of what `training` was given."""
        spec = super().rl_module_spec
        if isinstance(spec, RLModuleSpec) and spec.model_config:
            spec.model_config = _chosen(spec.model_config)
        return spec

    @property
    def has_own_module(self) -> bool:
        """Whether `rl_module_spec` names a class of the user's."""
        given = self.rl_module_spec
        return not (isinstance(given, RLModuleSpec) and issubclass(given.module_class, ArrayModule))

    def _model_keys(self) -> dict[str, Any]:
        """What the user chose, in `model_config` or in the spec of a module of ours."""
        in_spec = None if self.has_own_module else self.rl_module_spec.model_config
        return _chosen(ray_private.given(self).model_config) | (in_spec or {})

    def validate(self) -> None:
        if not (self.enable_rl_module_and_learner and self.enable_env_runner_and_connector_v2):
            raise UserError("masking needs RLlib's new API stack; remove the api_stack() call")
        own = ray_private.given(self)
        custom = (own.env_to_module_connector, own.module_to_env_connector, own.learner_connector)
        if any(custom) or self.is_multi_agent or not isinstance(self.rl_module_spec, RLModuleSpec):
            raise UserError(
                f"{type(self).__name__} runs one agent, one module and no connectors; for "
                "those, use add_masking on a stock config"
            )
        if self.num_envs_per_env_runner < self.num_learners:
            raise UserError("each learner takes a share of the envs; give at least as many envs")
        if (self.workers, self.gpus_per_worker) != (0, 0) and not self.in_evaluation:
            self._check_workers()
        window = self.metrics_num_episodes_for_smoothing
        if window is not None and not (isinstance(window, Integral) and window > 0):
            raise UserError(f"metrics_num_episodes_for_smoothing must be 1 or more, not {window!r}")
        self.reward_bounds()
        reward = self.reward_settings()
        try:
            self.algorithm_settings().check_clamp(reward.clamp, reward.clamp_moving_win_bound)
        except ValueError as error:
            raise UserError(str(error)) from None
        super().validate()

    def _check_workers(self) -> None:
        own = {"workers": _plain(self.workers), "gpus_per_worker": _plain(self.gpus_per_worker)}
        RunSettings.parse(own, f"{type(self).__name__}.training")
        others = ("num_env_runners", "num_learners", "num_gpus_per_env_runner")
        for name in (*others, "num_gpus_per_learner"):
            if getattr(self, name):
                raise UserError(f"workers sample and learn by themselves; set {name} to 0")

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        return RLModuleSpec(ArrayQModule if self.algorithm_name == "dqn" else ArrayPolicyModule)


def rainbow_keys(settings: AlgorithmSettings) -> dict[str, Any]:
    """DQN's settings that a user's module is told of, under RLlib's names."""
    named = {"double_q": settings.double, "num_atoms": settings.atoms}
    keys = named | settings.model_dump(include={"dueling", "v_min", "v_max"})
    return keys if settings.name == "dqn" else {}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    return value.item() if isinstance(value, np.generic) else value  # as Tune's samplers give


def _chosen(model_config: Any) -> dict[str, Any]:
    """The entries of a model config, less those that a dataclass left at their defaults."""
    if isinstance(model_config, dict):
        return model_config
    defaults = dataclasses.asdict(type(model_config)())
    return {k: v for k, v in dataclasses.asdict(model_config).items() if v != defaults[k]}
