"""An experiment: every package's section of settings, put together."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import yaml
from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from rllib_masked_trading.data.bars import DAY, Bars, bar_interval, same_interval
from rllib_masked_trading.data.features.entries import function_paths
from rllib_masked_trading.data.locations import overridden
from rllib_masked_trading.data.settings import FIRST_FEATURES
from rllib_masked_trading.envs.settings import EnvSettings, env_defaults
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation import tuning_dates
from rllib_masked_trading.evaluation.settings import METRICS, WalkForwardSettings
from rllib_masked_trading.files import write_file
from rllib_masked_trading.imports import allow_imports_from
from rllib_masked_trading.learning.settings import GUIDED_LR, AlgorithmSettings
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.settings.book import NO_DQN
from rllib_masked_trading.networks.settings import network_name
from rllib_masked_trading.plugin.settings import RunSettings
from rllib_masked_trading.settings import Flat, Section, read_yaml

_BARE_BOOK = re.compile(rb"^book:[ \t]*(#.*)?\r?$", re.MULTILINE)
BUNDLED = Path(__file__).parent / "experiments"
MAX_SAMPLE_VALUES = 10**9  # 4 GB, of which a runner holds about four copies
MIN_CHECKPOINTS = 4  # in a run that leaves their period unset
BOOK_NAME_STEPS, MIN_BOOK_STEPS = 2_000_000, 10_000  # a book's default: steps × names, and steps
# A name's own returns are mostly the market's, from which a neutral book can earn nothing.
NEUTRAL_FEATURES = [
    *FIRST_FEATURES,
    *({"name": "momentum", "bars": bars, "rank": True} for bars in (21, 252)),
]
# Futures are held for months. These change so slowly that earlier bars of them add only noise.
FUTURES_DEFAULTS = {"data.features": ["trend", "carry"], "data.window": 1}
NEUTRAL_BARS = 2000  # daily ones, that the median name needs for either
ENV_SECTIONS = ("env", "reward", "algorithm", "run")  # all others are for markets
_MARKET_ONLY = ("reward.drawdown_penalty", "reward.function", "algorithm.forecaster.enabled")
Settings = TypeVar("Settings", bound=Section)


class Experiment(MarketSettings):
    """The validated settings of an experiment.

    Build one with `load`, or from its sections: `Experiment(data={"source": "bars.csv"})`.

    With `env`, the sections for markets are left out of all that it writes, and mean nothing.
    """

    env: EnvSettings | None = None
    algorithm: AlgorithmSettings = AlgorithmSettings()
    run: RunSettings = RunSettings()
    walk_forward: WalkForwardSettings = WalkForwardSettings()

    @model_validator(mode="before")
    @classmethod
    def _choose_env_or_data(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or values.get("env") is None:
            return values
        if others := [key for key in cls.model_fields if key in values and key not in ENV_SECTIONS]:
            raise ValueError(f"env takes the place of the market; remove {' and '.join(others)}")
        env = {"name": values["env"]} if isinstance(values["env"], str) else values["env"]
        return {**values, "env": env, "data": {"source": "unused"}}

    @model_serializer(mode="wrap")
    def _own_sections(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values = dump(self)
        if self.env:
            return {key: values[key] for key in ENV_SECTIONS if key in values}
        return {key: section for key, section in values.items() if key != "env"}

    @model_validator(mode="after")
    def _suit_the_env(self) -> Self:
        if not self.env:
            if self.run.metric not in METRICS:
                raise ValueError(f"run.metric {self.run.metric} needs an env, and this is a market")
            if self.algorithm.network == "set":
                raise ValueError("network: set scores an env's items; for many names, use book")
            return self
        own, run = env_defaults(self.algorithm.name, self.algorithm.network, self.run.steps)
        used = {key: value for key, value in own.items() if self.algorithm.uses(key)}
        self.__dict__["algorithm"] = _with_defaults(self.algorithm, used)
        self.__dict__["run"] = _with_defaults(self.run, run)
        values = self.flat()
        if needs_prices := [key for key in _MARKET_ONLY if values[key]]:
            raise ValueError(f"{needs_prices[0]} needs a market, and this experiment has an env")
        if self.run.metric in METRICS and self.run.metric != "total_return":
            raise ValueError(
                "with env, run.metric is total_return, the mean over its episodes, or a number in "
                "their last info, as min:NAME or max:NAME"
            )
        return self

    @model_validator(mode="after")
    def _fit_defaults(self) -> Self:
        # They still count as unset, so that they follow a later change of `run.steps`.
        self.__dict__["algorithm"] = self.algorithm.fitted(self.run.steps)
        if self.reward.may_guide and not self.env:
            lr = GUIDED_LR[self.algorithm.name]
            self.__dict__["algorithm"] = _with_defaults(self.algorithm, {"lr": lr})
        if "checkpoint_every" not in self.run.model_fields_set:
            usual = RunSettings.model_fields
            default = usual["checkpoint_every"].default * self.run.stride
            default *= max(self.run.envs * max(self.run.runners, 1) // usual["envs"].default, 1)
            period = min(default, -(-self.run.steps // MIN_CHECKPOINTS))
            self.__dict__["run"] = _with_defaults(self.run, {"checkpoint_every": period})
        return self

    @model_validator(mode="after")
    def _check_clamp(self) -> Self:
        self.algorithm.check_clamp(self.reward.clamp, self.reward.clamp_moving_win_bound)
        return self

    @model_validator(mode="after")
    def _check_book(self) -> Self:
        if self.book and self.algorithm.name == "dqn":
            raise ValueError(NO_DQN)
        return self

    @model_validator(mode="after")
    def _check_sample_size(self) -> Self:
        data, steps = self.data, self.run.envs * self.algorithm.rollout_length
        values = steps * (data.window * (len(data.features) + len(data.feature_columns)) + 8)
        if not self.env:  # whose size `EnvTask.check` knows
            check_sample_size(values, "run.envs, algorithm.rollout_length or data.window")
        return self

    @classmethod
    def load(
        cls,
        source: "Experiment | Mapping[str, Any] | str | os.PathLike[str]",
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read a YAML file, a bundled name or a mapping. `overrides` has dotted keys.

        A path in a file is relative to that file, and one in `overrides` to the working directory.
        """
        overrides = dict(overrides or {})
        folder, where = Path.cwd(), "the experiment"
        if isinstance(source, Experiment):
            values = source.model_dump(exclude_unset=True)
        elif isinstance(source, Mapping):
            values = dict(source)
        else:
            path = _find(source)
            values, folder, where = read_yaml(path), path.absolute().parent, os.fspath(source)
            if values.get("book", {}) is None and _BARE_BOOK.search(path.read_bytes()):
                raise UserError(
                    f"{where}: `book:` has nothing under it. Write `book: {{}}` to share the cash "
                    "with no limits, or remove it for an account for each symbol"
                )
            values = tuning_dates.completed(values, folder)
        experiment = cls.parse(overridden(values, overrides), where)
        if experiment.imports:
            allow_imports_from(folder, Path.cwd())
        return experiment.with_data(experiment.data.relative_to(folder, overrides))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        return self.load(self, overrides)

    def suited_to(self, bars: Bars) -> Self:
        """A copy with the defaults that depend on its bars. They then count as set."""
        defaults: Flat = {}
        if self.book:
            steps = BOOK_NAME_STEPS // max(len(bars.symbols), 2)
            defaults["run.steps"] = max(steps, MIN_BOOK_STEPS)
            if self.book.max_net and len(bars.symbols) > 1 and _span_years_of_days(bars):
                defaults["data.features"] = NEUTRAL_FEATURES
        unset = not self.data.model_fields_set & {"features", "columns"}
        if unset and bars.is_future.mean() > 0.5 and _span_years_of_days(bars):
            defaults |= FUTURES_DEFAULTS
        return self.inheriting(defaults) if defaults else self

    @property
    def imports(self) -> dict[str, str]:
        """The user's own code that it names, as `module:name`, by setting."""
        paths = {
            "rules.mask_function": self.rules.mask_function,
            "reward.function": self.reward.function,
            "algorithm.network": network_name(self.algorithm.network),
            "env.name": self.env.name if self.env else None,
            **function_paths(self.data.features),
        }
        return {setting: path for setting, path in paths.items() if path and ":" in path}

    @property
    def sources(self) -> dict[str, str]:
        """Where it reads data from, by setting."""
        return {} if self.env else self.data.sources

    def require_market(self, command: str) -> None:
        if self.env:
            raise UserError(f"{command} needs bars, and this experiment has an env and no data")

    def idle_keys(self) -> list[str]:
        """The dotted keys that were changed from their defaults, and have no effect."""
        defaults = type(self).parse({"data": {"source": "any"}}).flat()
        values = self.flat()
        switched_off = [key for key, on in self._switches().items() if not on]
        return [
            *(f"algorithm.{key}" for key in self.algorithm.idle_keys()),
            *(key for key in switched_off if values.get(key, defaults[key]) != defaults[key]),
        ]

    def uses(self, key: str) -> bool:
        """For a key that `idle_keys` can name."""
        if key in (switches := self._switches()):
            return switches[key]
        return self.algorithm.uses(key.removeprefix("algorithm."))

    def _switches(self) -> dict[str, bool]:
        """The keys that another one turns on, beyond those that `algorithm` knows of."""
        forecaster = self.algorithm.forecaster
        return {
            **{f"algorithm.forecaster.{key}": forecaster.enabled for key in forecaster.flat()},
            "algorithm.episode_length": not self.env,
            "reward.clamp_alpha": self.reward.clamp,
            "rules.confidence_temperature": self.algorithm.name == "dqn",
        }

    def save(self, path: str | os.PathLike[str], *, given_only: bool = False) -> None:
        """Write every setting, or only those that were set. A URI loses its credentials."""
        values = self.model_dump(mode="json", exclude_unset=given_only)
        write_file(Path(path), yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode())


def check_sample_size(values: int, settings: str) -> None:
    if values > MAX_SAMPLE_VALUES:
        raise UserError(
            f"one runner's sample would hold {values:,} numbers, and the limit is "
            f"{MAX_SAMPLE_VALUES:,}; lower {settings}"
        )


def _span_years_of_days(bars: Bars) -> bool:
    """Enough of them that a feature can spend one on its first value."""
    long_enough = np.median(np.diff(bars.offsets)) >= NEUTRAL_BARS
    return bool(long_enough) and same_interval(bar_interval(bars), DAY)


def _with_defaults(section: Settings, defaults: Mapping[str, Any]) -> Settings:
    """A copy in which they stand for the keys that are unset, and still count as unset."""
    fitted = section.model_copy()
    fitted.__dict__.update({k: v for k, v in defaults.items() if k not in section.model_fields_set})
    return fitted


def _find(source: str | os.PathLike[str]) -> Path:
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}
    path = Path(source).expanduser()
    if path.is_file():
        if {".csv", ".parquet"} & {suffix.lower() for suffix in path.suffixes}:
            raise UserError(
                f"{path} holds data, not an experiment; `masked-trading init DATA` writes one"
            )
        return path
    if os.fspath(source) in bundled:
        return bundled[os.fspath(source)]
    raise UserError(
        f"there is no experiment file {path}; give a YAML file (`masked-trading init DATA` writes "
        f"one) or a bundled name: {', '.join(bundled)}"
    )
