"""A sweep file: an experiment, a space of its settings, and how to search it. No Ray."""

import contextlib
import itertools
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, model_validator

from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.data.locations import counted_from
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.settings import Metric
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import write_file
from rllib_masked_trading.imports import allow_imports_from
from rllib_masked_trading.settings import Flat, Section, apply_overrides, read_yaml

READY = Path(__file__).parents[2] / "tuning"  # the sweeps that come with the package

# A number for each key of the space. For a choice it is the index, as a value may be a list.
Point = dict[str, float]

# Trials are ranked against each other, so they must be scored alike and on the same bars.
_SHARED = (
    "data",
    "env",
    "run.metric",
    "run.validations",
    "run.validation_bars",
    "run.tuned_on",
    "walk_forward",
)
_DERIVED_FROM_BARS = ("data.features", "data.columns", "data.window")
_RESOURCES = [
    f"run.{key}"
    for kind in ("worker", "runner", "learner")
    for key in (f"{kind}s", f"gpus_per_{kind}")
] + ["run.seeds"]
_EXAMPLES = 100
# What PBT may change in the middle of training. Other keys are copied with the weights.
_MUTABLE = (
    *("lr", "gamma", "gae_lambda", "entropy_coeff", "vf_loss_coeff", "clip_param", "kl_coeff"),
    *("epochs", "minibatch_size", "grad_clip", "batch_size", "replay_ratio", "tau", "epsilon_end"),
)


class Dimension(Section):
    """The values that one key may take. Give exactly one of these."""

    uniform: tuple[float, float] | None = None
    """A number from low to high."""
    loguniform: tuple[float, float] | None = None
    """A number from low to high, with each power of ten as likely as the next."""
    randint: tuple[int, int] | None = None
    """A whole number from low up to, but not including, high."""
    choice: list[Any] | None = Field(None, min_length=1, max_length=1000)
    """One of these values."""

    @model_validator(mode="before")
    @classmethod
    def _is_a_mapping(cls, value: Any) -> Any:
        if not isinstance(value, Mapping | None):
            raise ValueError(
                f"write it like {{uniform: [0, 1]}} or {{choice: [16, 32]}}, not {value!r:.80}"
            )
        return value

    @model_validator(mode="after")
    def _is_one_range(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of uniform, loguniform, randint and choice")
        ends = self.uniform or self.loguniform or self.randint
        if ends and ends[0] >= ends[1]:
            raise ValueError(f"write the range as [low, high] with low below high, not {[*ends]}")
        if self.loguniform and self.loguniform[0] <= 0:
            raise ValueError("loguniform needs a low above 0; use uniform to include 0")
        return self

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest number of a `Point`."""
        if self.randint:
            return self.randint[0], self.randint[1] - 1
        return self.uniform or self.loguniform or (0, len(self.choice or ()) - 1)

    def value(self, number: float) -> Any:
        return self.choice[int(number)] if self.choice else number

    def draw(self, rng: random.Random) -> float:
        low, high = self.ends
        if self.loguniform:
            return self.clip(math.exp(rng.uniform(math.log(low), math.log(high))))
        return rng.uniform(low, high) if self.uniform else rng.randint(int(low), int(high))

    def clip(self, number: float) -> float:
        return min(max(number, self.ends[0]), self.ends[1])

    def samples(self) -> list[Any]:
        """Values that stand for all. The one inside a range finds a key that needs an integer."""
        low, high = self.ends
        inside = [] if self.randint else [low + (high - low) / math.pi]
        return self.choice or [low, high, *inside]


class SweepSettings(Section):
    """A sweep file."""

    experiment: str = Field(min_length=1)
    """An experiment file, relative to this one, or a bundled name."""
    set: dict[str, Any] = Field({})
    """Keys of the experiment to change for every trial, written as for `--set`."""
    space: dict[str, Dimension] = Field(min_length=1, max_length=50)
    """Experiment keys to search, each with `uniform`, `loguniform`, `randint` or `choice`."""
    trials: int = Field(20, ge=1, le=1000)
    """Settings to try. With `pbt`, the size of the population."""
    search: Literal["optuna", "random", None] = None
    """How settings are proposed. Unset: `optuna`, or `random` with `pbt`."""
    scheduler: Literal["asha", "pbt", "none", None] = "asha"
    """`asha` stops poor trials early, and `pbt` replaces them with changed copies of good ones."""
    metric: Metric | None = None
    """What ranks trials, on validation and after costs. Unset: the experiment's `run.metric`."""
    seeds: int = Field(1, ge=1, le=25)
    """Train each trial with this many seeds, from `run.seed` up, and rank it by their median."""
    concurrency: int | None = Field(None, ge=1)
    """Most trials at a time. Unset: as many as the cluster has room for."""
    seed: int = Field(0, ge=0)
    """Seeds the search."""

    @model_validator(mode="after")
    def _suits_the_scheduler(self) -> Self:
        if self.scheduler != "pbt":
            return self
        if self.search == "optuna":
            raise ValueError("pbt starts from a random population; write search: random")
        if self.trials < 2:
            raise ValueError("pbt needs at least 2 trials")
        if self.concurrency:
            raise ValueError("pbt's whole population takes turns on the cluster; drop concurrency")
        if not self.mutable:
            names = ", ".join(f"algorithm.{name}" for name in _MUTABLE)
            raise ValueError(f"pbt needs a key in space that can change in training: {names}")
        return self

    @property
    def mutable(self) -> list[str]:
        return [key for key in self.space if key in {f"algorithm.{name}" for name in _MUTABLE}]


def find_sweep(source: str | Path) -> Path:
    """The user's own file, or else a ready one, as `quick` or as a checkout has it."""
    ready = {path.stem: path for path in sorted(READY.glob("*.yaml"))}
    path = Path(source).expanduser()
    if path.is_file():
        return path
    for name, file in ready.items():
        if path in (Path(name), Path("tuning", file.name)):
            return file
    raise UserError(f"cannot read {path}: no such file. The ready sweeps are {', '.join(ready)}")


def _within(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


@dataclass(frozen=True)
class Sweep:
    settings: SweepSettings
    experiment: Experiment  # with `set` and the overrides applied
    # On a resume, by algorithm: what the keys that a trial leaves unset were when the sweep began.
    defaults: Mapping[str, Flat] = field(default_factory=dict)

    @classmethod
    def load(cls, path: str | Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read and check a sweep file. `overrides` are its own keys, or its experiment's."""
        path = find_sweep(path)
        folder = Path() if path.parent == READY else path.parent
        own: dict[str, Any] = {}
        others: dict[str, Any] = {}
        values = read_yaml(path)
        if values.keys() & {"data", "env"} and "space" not in values:
            raise UserError(f"{path} is an experiment; a sweep file has `experiment` and `space`")
        for key, value in (overrides or {}).items():
            section, _, rest = key.partition(".")
            if section == "space" and rest and isinstance(values.get("space"), dict):
                values["space"] = {**values["space"], rest: value}
            else:
                (others if section in Experiment.model_fields else own)[key] = value
        if "experiment" in own and Path(str(own["experiment"])).is_file():
            own["experiment"] = str(Path(own["experiment"]).absolute())
        settings = SweepSettings.parse(apply_overrides(values, own), str(path))

        in_file = {k: v for k, v in settings.set.items() if f"space.{k}" not in (overrides or {})}
        beside, fixed = folder / settings.experiment, counted_from(folder, in_file)
        if settings.metric:
            fixed["run.metric"] = settings.metric
        is_file = beside.is_file() or beside.suffix in (".yaml", ".yml")
        experiment = Experiment.load(beside if is_file else settings.experiment, fixed | others)
        if both := sorted(settings.space.keys() & {*fixed, *others}):
            raise UserError(
                f"{both[0]} is both set and searched. To fix its value, write "
                f"--set 'space.{both[0]}={{choice: [VALUE]}}'"
            )
        if settings.scheduler == "pbt" and experiment.run.validations < 2:
            raise UserError("pbt acts between validations; set run.validations to 2 or more")
        sweep = cls(settings, experiment)
        if any(experiment.imports for experiment in sweep.extremes()):
            allow_imports_from(beside.absolute().parent, folder.absolute())
        return sweep

    def save(self, folder: Path) -> None:
        """Write sweep.yaml and, with every override in it, experiment.yaml.

        Defaults are left out of that, since some depend on keys that the space may change.
        """
        self.experiment.save(folder / "experiment.yaml", given_only=True)
        values = self.settings.model_dump(mode="json", exclude_none=True, exclude={"set", "metric"})
        values |= {"experiment": "experiment.yaml", "scheduler": self.settings.scheduler or "none"}
        write_file(folder / "sweep.yaml", yaml.safe_dump(values, sort_keys=False).encode())

    def values(self, point: Mapping[str, float]) -> dict[str, Any]:
        return {key: dimension.value(point[key]) for key, dimension in self.settings.space.items()}

    def shown(self, point: Mapping[str, float]) -> dict[str, Any]:
        """Its values, for printing and saving. A choice may be a URI."""
        return without_credentials(self.values(point))

    def experiment_at(self, point: Mapping[str, float]) -> Experiment:
        return self.experiment_with(self.values(point))

    def experiment_with(self, values: Flat) -> Experiment:
        experiment = self.experiment.with_overrides(values)
        earlier = self.defaults.get(experiment.algorithm.name)
        return experiment.inheriting(earlier) if earlier else experiment

    def random_point(self, number: int) -> Point:
        rng = random.Random(f"{self.settings.seed} {number}")
        return {key: dimension.draw(rng) for key, dimension in self.settings.space.items()}

    def extremes(self) -> list[Experiment]:
        """An experiment for each choice and each end of a range. Refuses one that cannot exist."""
        space = self.settings.space
        for key in space:
            if _within(key, _SHARED) and not _within(key, _DERIVED_FROM_BARS):
                raise UserError(
                    f"space: {key} cannot be searched, since trials must be scored alike and on "
                    "the same bars. Of the data's keys, features, columns and window can"
                )
        return [self._allowing(key, value) for key in space for value in space[key].samples()]

    def largest(self) -> list[Experiment]:
        """Each mix of the fewest and the most processes and GPUs that the space allows."""
        space = self.settings.space
        ordered = {
            key: sorted(space[key].samples(), key=float) for key in space.keys() & _RESOURCES
        }
        ends = {key: (values[0], values[-1]) for key, values in ordered.items()}
        mixes = []
        for mix in itertools.product(*ends.values()):
            with contextlib.suppress(UserError):  # such a trial fails by itself
                mixes.append(self.experiment_with(dict(zip(ends, mix, strict=True))))
        return mixes

    def examples(self) -> list[Experiment]:
        """Trials that could be drawn: each choice and end of a range, and many mixtures."""
        space = self.settings.space
        ends = [{key: value} for key in space for value in space[key].samples()]
        examples = []
        for number, fixed in enumerate([*ends, *[{}] * _EXAMPLES]):
            with contextlib.suppress(UserError):  # such a trial fails by itself
                examples.append(
                    self.experiment_with(self.values(self.random_point(number)) | fixed)
                )
        return examples

    def _allowing(self, key: str, value: Any) -> Experiment:
        """A value may be valid only beside some value of another key in the space."""
        errors = []
        for others in ({}, *(self.values(self.random_point(n)) for n in range(20))):
            try:
                return self.experiment_with({**others, key: value})
            except UserError as error:
                errors.append(error)
        raise UserError(f"space: {key} cannot be {value!r:.80}: {errors[0]}")
