"""The `algorithm` section of an experiment."""

import json
import re
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    field_validator,
    model_validator,
)

from rllib_masked_trading.networks.settings import (
    OPTIONS,
    RECURRENT,
    Activation,
    Architecture,
    Hidden,
    NetworkKind,
    WindowShape,
    complete_options,
)
from rllib_masked_trading.settings import Flat, Section, with_numbers

Schedule = tuple[tuple[float, float], ...]  # RLlib's: (step, value), joined by straight lines
_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_SCHEDULE: TypeAdapter[Schedule] = TypeAdapter(tuple[tuple[_Size, _Size], ...])


def _number_or_schedule(**limit: Any) -> PlainValidator:
    number: TypeAdapter[float] = TypeAdapter(Annotated[float, Field(allow_inf_nan=False, **limit)])

    def validate(value: Any) -> float | Schedule:
        if not isinstance(value, list | tuple):
            return number.validate_python(value)
        points = _SCHEDULE.validate_python(value)
        if len(points) < 2 or points[0][0] or any(a[0] >= b[0] for a, b in pairwise(points)):
            raise ValueError("write a schedule as [[0, value], [step, value], ...], steps rising")
        number.validate_python(max(value for _, value in points))
        return points

    return PlainValidator(validate)


_AS_IT_IS = PlainSerializer(lambda value: value)  # or pydantic warns that a schedule is no float

# Where an algorithm's default differs from PPO's, which the fields below hold.
DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {},
    "a2c": {"rollout_length": 4, "lr": 3e-3, "entropy_coeff": 0.02},
    "dqn": {"rollout_length": 4, "lr": 5e-4, "lr_final_share": 0.02, "input_decay": 0.15},
}
# A guide has no noise, and needs finer distinctions than small steps can reach in one run.
GUIDED_LR = {"ppo": 4e-3, "a2c": 1e-2, "dqn": 2e-3}
# A signal reaches a recurrent cell's loss by a longer way, and the usual decay would drop it too.
RECURRENT_INPUT_DECAY = {"ppo": 0.1, "a2c": 0.1, "dqn": 0.05}
SHARES_OF_RUN = {"warmup_steps": 10, "epsilon_steps": 4}  # unset, each is at most 1 / n of it
_MARKS = re.compile(r"([a-z0-9]+(?:, [a-z0-9]+)*): ")  # begin the help of a key that only some use


class ForecasterSettings(Section):
    enabled: bool = False
    """Train a small network to predict the coming return, and show the policy its prediction."""
    horizon: int = Field(1, ge=1, le=100_000)
    """The label is the return over this many bars. It looks ahead, within the training period."""
    hidden: Hidden = (32,)
    """Widths of the forecaster's hidden layers."""
    lr: float = Field(1e-3, gt=0)
    """The forecaster's learning rate. It falls in step with `algorithm.lr`."""
    every: int = Field(1, ge=1)
    """Update the forecaster on every n-th gradient step of the main network."""


class AlgorithmSettings(Section):
    """A key marked with an algorithm's name has no effect on the others."""

    ADDED: ClassVar[Flat] = {
        "network": "mlp",
        "network_options": {},
        "sequence_length": 16,
        "burn_in": 8,
        "bfloat16": False,
        "cuda_graphs": True,
        "muon": False,
        "entropy_floor": 0,
    }

    name: Literal["ppo", "a2c", "dqn"] = "ppo"
    """The algorithm."""
    network: NetworkKind = "mlp"
    """`mlp`, `gru`, `lstm`, `conv`, `attention`, `set`, or your torch module as `module:Class`."""
    network_options: dict[str, Any] = Field(default={})
    """Keyword arguments of the network's class."""
    hidden: Hidden = (64, 64)
    """Widths of a built-in network's hidden layers. Actor and critic each have their own."""
    activation: Activation = "relu"
    """The activation function of those layers, and of the forecaster."""
    sequence_length: int = Field(16, ge=1, le=10_000)
    """With `gru` or `lstm`, the steps in a training sequence."""
    rollout_length: int = Field(64, ge=1, le=100_000)
    """Steps of each env in one sample."""
    episode_length: int = Field(256, ge=1)
    """Bars in a training episode, which starts flat at a random bar of the training period."""
    gamma: float = Field(0.9, ge=0, le=1)
    """The discount factor. A [guide](learning.md) already values an order's future effects, so the
    horizon need only cover the rules that the guide does not model."""
    lr: Annotated[float | Schedule, _number_or_schedule(gt=0), _AS_IT_IS] = 1e-3
    """Adam's learning rate at the start, or a schedule such as `[[0, 1e-3], [100000, 1e-4]]`.
    With `reward.guide` the default is 0.004, 0.01 for a2c and 0.002 for dqn."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate decays over `run.steps`, unless `lr` is a schedule itself."""
    lr_final_share: float = Field(0.05, ge=0, le=1)
    """The final learning rate, as a fraction of `lr`."""
    muon: bool = False
    """Optimize each linear layer of at least 16 × 16 with Muon (weight decay 0.1), and the other
    weights with Adam. Each step costs more, but fewer may be needed."""
    grad_clip: float | None = Field(1.0, gt=0)
    """Clip gradients to this norm."""
    input_decay: float = Field(0.3, ge=0, le=10)
    """A group lasso on the inputs: how far each input's weights shrink per step, in multiples of
    the learning rate. Most market features are noise, and this drops the useless ones. For `gru`
    and `lstm` the default is a third as large. With a guide, a third of the value applies."""
    bfloat16: bool = True
    """Train in mixed precision (bfloat16 products, float32 sums) on CPUs where that is faster.
    Weights, validations and saved policies are always float32."""
    compile: bool = False
    """Run the loss under `torch.compile`, which needs a C++ compiler and time to start."""
    cuda_graphs: bool = True
    """On a GPU, replay the rollout and the update of `mlp` and `set` as CUDA graphs."""
    forecaster: ForecasterSettings = ForecasterSettings()
    """A return forecaster beside the policy."""

    gae_lambda: float = Field(0.8, ge=0, le=1)
    """ppo, a2c: λ of generalised advantage estimation."""
    entropy_coeff: Annotated[float | Schedule, _number_or_schedule(ge=0), _AS_IT_IS] = 0.01
    """ppo, a2c: weight of the entropy bonus, over legal actions. It may be a schedule, as `lr`."""
    entropy_floor: Annotated[float | Schedule, _number_or_schedule(ge=0), _AS_IT_IS] = 0
    """ppo, a2c: while the mean entropy, in nats, of the steps that offer a choice is under this,
    `entropy_coeff` is raised by the shortfall. It may be a schedule."""
    vf_loss_coeff: float = Field(0.5, ge=0)
    """ppo, a2c: weight of the critic's squared error."""
    epochs: int = Field(4, ge=1, le=1000)
    """ppo: passes over each sample."""
    minibatch_size: int = Field(2048, ge=1)
    """ppo: rows in a gradient step, over all learners."""
    clip_param: float = Field(0.2, gt=0)
    """ppo: the clip range of the probability ratio."""
    kl_coeff: float = Field(0, ge=0)
    """ppo: weight of the KL divergence from the policy that sampled."""

    batch_size: int = Field(256, ge=1, le=1 << 20)
    """dqn: rows in a gradient step, over all learners."""
    replay_ratio: float = Field(4, gt=0, le=10_000)
    """dqn: rows trained for each step sampled."""
    replay: Literal["uniform", "proportional", "rank"] = "proportional"
    """dqn: how rows are sampled from the replay buffer."""
    replay_capacity: int = Field(1_000_000, ge=1, le=10**9)
    """dqn: the size of the replay buffer in rows, over all learners."""
    replay_alpha: float = Field(0.6, ge=0, le=10)
    """dqn: a row's probability is proportional to its priority, or 1 / rank, to this power."""
    replay_beta: float = Field(0.4, ge=0, le=1)
    """dqn: the importance weights' exponent at the start. It rises to 1 over `run.steps`."""
    stratified: bool = True
    """dqn: sample one row from each of `batch_size` equal slices of the total priority."""
    priority_decay: float = Field(1, gt=0, le=1)
    """dqn: multiplies a priority that `priority_decay_after` gradient steps have not refreshed."""
    priority_decay_after: int = Field(1000, ge=1)
    """dqn: gradient steps between those decays."""
    warmup_steps: int = Field(4096, ge=0)
    """dqn: steps of random legal actions before learning starts. The default is capped at a tenth
    of the run."""
    epsilon_end: float = Field(0.1, ge=0, le=1)
    """dqn: the chance of a random legal action falls from 1 to this. With `noisy` it is 0."""
    epsilon_steps: int = Field(100_000, ge=1)
    """dqn: steps over which epsilon falls. The default is capped at a quarter of the run."""
    tau: float = Field(0.01, gt=0, le=1)
    """dqn: the Polyak rate at which the target network follows the online one, per gradient
    step."""
    double: bool = True
    """dqn: the online network picks the next action, and the target network values it."""
    dueling: bool = False
    """dqn: Q is a state value plus advantages centred over the legal actions."""
    noisy: bool = False
    """dqn: explore with learned noise on the weights."""
    n_step: int = Field(1, ge=1, le=100)
    """dqn: rewards summed before bootstrapping."""
    burn_in: int = Field(8, ge=0, le=10_000)
    """dqn: with `gru` or `lstm`, earlier steps that refresh a replayed sequence's stored state."""
    loss: Literal["huber", "squared"] = "huber"
    """dqn: the loss on a TD error. C51 uses cross-entropy instead."""
    td_cap: float | None = Field(None, gt=0)
    """dqn: clip the absolute TD error to this, in the scalar loss and in the priorities."""
    atoms: int = Field(1, ge=1, le=1001)
    """dqn: atoms of the C51 return distribution; 1 for none."""
    v_min: float = -10
    """dqn: the lowest atom, in scaled reward."""
    v_max: float = 10
    """dqn: the highest atom."""
    moving_support: bool = False
    """dqn: the atoms follow the bounds of `reward.clamp` instead of `v_min` and `v_max`."""
    support_scale: float = Field(5, ge=1)
    """dqn: a moving support is this many times the bounds, as returns are wider than rewards."""

    @field_validator("network_options")
    @classmethod
    def _as_saved(cls, options: dict[str, Any]) -> dict[str, Any]:
        """So that the class gets the same arguments in training as in a saved policy."""
        try:
            return json.loads(json.dumps(with_numbers(options), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ValueError(f"give only numbers, text, lists and mappings ({error})") from None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        # Left out of `model_fields_set`, so that changing `name` later changes them too.
        defaults = dict(DEFAULTS[self.name])
        if self.recurrent:
            defaults["input_decay"] = RECURRENT_INPUT_DECAY[self.name]
        if self.recurrent and self.name == "a2c":  # no sequence outlasts a rollout
            defaults["rollout_length"] = self.sequence_length
        for key, value in defaults.items():
            if key not in self.model_fields_set:
                self.__dict__[key] = value
        complete_options(self.network, self.network_options)
        if self.v_min >= self.v_max:
            raise ValueError("v_min must be below v_max")
        if self.moving_support and (self.name != "dqn" or self.atoms == 1):
            raise ValueError("moving_support needs name: dqn and more than 1 in atoms")
        return self

    def fitted(self, steps: int) -> Self:
        """A copy whose unset schedules suit a run of `steps`. They still count as unset."""
        fitted = self.model_copy()
        for key, parts in SHARES_OF_RUN.items():
            if self.name == "dqn" and key not in self.model_fields_set:
                default = type(self).model_fields[key].default
                fitted.__dict__[key] = min(default, max(steps // parts, 1))
        return fitted

    def idle_keys(self) -> list[str]:
        """The keys that were set to other than their default, and have no effect here."""
        defaults = type(self)(name=self.name)
        return [
            key
            for key in type(self).model_fields
            if key in self.model_fields_set
            and getattr(self, key) != getattr(defaults, key)
            and not self.uses(key)
        ]

    def uses(self, key: str) -> bool:
        """Whether the key has an effect, given the others."""
        marks = _MARKS.match(type(self).model_fields[key].description or "")
        if marks and self.name not in marks[1].split(", "):
            return False
        built_in, falls = self.network in OPTIONS, not isinstance(self.lr, tuple)
        prioritized = self.replay != "uniform"
        return {
            "hidden": built_in,
            "activation": built_in or self.forecaster.enabled,
            "sequence_length": self.recurrent,
            "burn_in": self.recurrent,
            "lr_schedule": falls,
            "lr_final_share": falls and self.lr_schedule != "constant",
            **dict.fromkeys(("epsilon_end", "epsilon_steps"), not self.noisy),
            **dict.fromkeys(("v_min", "v_max"), self.atoms > 1 and not self.moving_support),
            "support_scale": self.moving_support,
            "loss": self.atoms == 1,
            **dict.fromkeys(("replay_alpha", "replay_beta", "priority_decay"), prioritized),
            "priority_decay_after": prioritized and self.priority_decay < 1,
        }.get(key, True)

    @property
    def recurrent(self) -> bool:
        return self.network in RECURRENT

    def architecture(self, window: WindowShape | None = None) -> Architecture:
        """`window` is where an observation holds its bars, if the env says."""
        shared = Architecture(
            network=self.network,
            options=complete_options(self.network, self.network_options),
            hidden=self.hidden,
            activation=self.activation,
            window=window,
            forecaster=self.forecaster.hidden if self.forecaster.enabled else None,
            critic=self.name != "dqn",
        )
        support = (self.v_min, self.v_max)
        if self.moving_support:
            support = (-self.support_scale, self.support_scale)
        rainbow = (
            self.model_dump(include={"dueling", "noisy", "atoms"}) if self.name == "dqn" else {}
        )
        return shared.model_copy(update=rainbow | {"support": support})

    @property
    def label_horizon(self) -> int:
        """Bars that the forecaster's labels look ahead; 0 without one."""
        return self.forecaster.horizon if self.forecaster.enabled else 0

    def check_clamp(self, clamp: bool, moving_win_bound: bool) -> None:
        if self.moving_support and not clamp:
            raise ValueError("algorithm.moving_support follows the clamp; set reward.clamp: true")
        if self.moving_support and moving_win_bound:
            raise ValueError(
                "algorithm.moving_support and reward.clamp_moving_win_bound feed each other and "
                "grow without limit; turn one of them off"
            )
