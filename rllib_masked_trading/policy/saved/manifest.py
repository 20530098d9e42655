"""The contents of policy.json."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from rllib_masked_trading.data.bars import ADJUSTED, CONTRACT, MEMBERSHIP, Bars, same_interval
from rllib_masked_trading.data.dataset import Dataset, trading_fingerprints
from rllib_masked_trading.data.features.entries import function_paths
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.data.periods import Span
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.market.settings import (
    AccountSettings,
    MarketSettings,
    RewardSettings,
    RuleSettings,
)
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.market.sizing import with_bars_per_year
from rllib_masked_trading.networks.settings import (
    Architecture,
    Hidden,
    Items,
    NetworkKind,
    WindowShape,
    network_name,
)
from rllib_masked_trading.policy.saved.feature_ranges import Range, find_ranges
from rllib_masked_trading.policy.saved.spaces import EnvSpec, ModuleSpec
from rllib_masked_trading.policy.saved.spacing import Spacing, find_spacings
from rllib_masked_trading.policy.saved.timetable import Timetables, find_timetables
from rllib_masked_trading.settings import Section

FORMAT_VERSION = 2
MAX_MEMBERS = 32  # of an ensemble

# Each section's first keys. Any other counts in a fingerprint only when it changes what was done.
_FIRST_KEYS = {
    "network": "algorithm observation_size actions activation dueling",
    "features": "features columns window mean scale",
    "account": "cash positions fee_bps fee_fixed slippage_bps borrow_rate",
    "rules": """min_hold_bars stop_loss take_profit trailing_stop max_hold_bars long_only
        allowed_positions max_leverage lot_size min_order_value max_step max_volume_share
        cooldown_bars max_trades_per_day daily_loss_limit max_drawdown trading_hours timezone
        t_plus_one mask_function min_confidence confidence_temperature""",
    "reward": "drawdown_penalty function scale clamp clamp_alpha clamp_moving_win_bound",
    "book": "max_names max_gross max_net max_position groups max_group max_turnover min_cash",
    "data": "settings fingerprint periods interval volatility odd_runs",
}

_OWN_MODULES = [
    f"rllib_masked_trading.plugin.stock.{name.lower()}:Masked{name}Module"
    for name in ("PPO", "DQN", "BC")
]


class NetworkSpec(Section):
    """What the weights do not say about themselves."""

    algorithm: Literal["ppo", "a2c", "dqn", "appo", "impala", "bc", "marwil"]
    observation_size: int = Field(ge=1)
    actions: int = Field(ge=1)  # or the outputs of the action layout, if they are not Discrete
    activation: Literal["relu", "tanh"]
    dueling: bool = False
    name: NetworkKind = "mlp"  # a perceptron's weights say the rest
    options: dict[str, Any] = Field(default={})
    hidden: Hidden = ()
    window: WindowShape | None = None
    rl_module: ModuleSpec | None = None  # `name` is then its class, and `options` its model_config
    seeds: tuple[int, ...] = Field((), max_length=MAX_MEMBERS)  # of an ensemble's members

    @classmethod
    def of(
        cls, algorithm: str, observation_size: int, actions: int, architecture: Architecture
    ) -> Self:
        sizes = {"observation_size": observation_size, "actions": actions}
        values = architecture.model_dump(include={"activation", "dueling"})
        if architecture.network != "mlp":
            values |= architecture.model_dump(include={"options", "hidden", "window"})
        return cls.parse({"algorithm": algorithm, "name": architecture.network, **sizes, **values})

    @property
    def items(self) -> Items | None:
        """Of a set network."""
        if self.name != "set" or not self.window:
            return None
        return Items(self.window.bars, self.window.width, self.actions - self.window.bars)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.window and self.window.bars * self.window.width > self.observation_size:
            raise ValueError("the window is larger than the observation")
        items = self.items or Items(0, 0, -1)
        fits = items.rows * items.features == self.observation_size and items.others >= 0
        if self.name == "set" and not fits:
            raise ValueError("a set network's window is its observation, with an action a row")
        if self.rl_module and ":" not in network_name(self.name):
            raise ValueError("an RLModule's name is its class, as module:Class")
        return self


class DataSpec(Section):
    """The bars that a policy was trained on."""

    settings: dict[str, Any]  # the experiment's `data` section, to read them again
    fingerprint: str
    periods: dict[str, tuple[int, int]]  # train, validation and test, as `Dataset.spans`
    interval: int = Field(gt=0)  # of all the bars together, in microseconds
    volatility: float = Field(gt=0)
    odd_runs: tuple[int, int] = (0, 0)  # as in `Spacing`, when every symbol has that interval
    spacings: tuple[Spacing, ...] = ()  # when they differ
    membership: bool = False  # whether a book's bars had `in_universe`
    futures_columns: dict[str, tuple[str, ...]] = Field(default={})  # that each future's bars had
    inherited: tuple[Span, ...] = ()  # on which the policy's ancestors were trained or chosen
    trading_fingerprints: dict[str, str] = Field(default={})
    feature_ranges: tuple[Range, ...] = ()  # for warnings alone, so no fingerprint covers them
    timetables: Timetables = Timetables()  # for refusals alone, so the same holds

    @property
    def reading(self) -> dict[str, Any]:
        """`settings`, with the keys that came after the policy was stored."""
        return DataSettings.completed(self.settings)

    def other_costs(self, bars: Bars, source: str) -> list[str]:
        """A warning for each cost column, or the like, that has changed in the policy's bars."""
        return [
            f"warning: the {what} in {source} are not those that the policy was trained with"
            for what, now in trading_fingerprints(bars).items()
            if self.trading_fingerprints.get(what, now) != now
        ]

    @property
    def seen(self) -> tuple[Span, ...]:
        """All the dates that have shaped the weights: in order, and none touching the next."""
        spans: list[Span] = []
        own = self.periods["train"], self.periods["validation"]
        for start, end in sorted((*self.inherited, *own)):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(spans[-1][1], end)
            elif start < end:
                spans.append((start, end))
        return tuple(spans)

    def has_seen(self, times: np.ndarray) -> bool:
        return any(((times >= start) & (times < end)).any() for start, end in self.seen)

    @property
    def known_spacings(self) -> tuple[Spacing, ...]:
        return self.spacings or (Spacing(interval=self.interval, odd_runs=self.odd_runs),)

    def matching(self, interval: int) -> int | None:
        """The policy's own interval that counts as this one, if any does."""
        known = (self.interval, *(spacing.interval for spacing in self.spacings))
        nearest = min(known, key=lambda own: abs(own - interval))
        return nearest if same_interval(nearest, interval) else None


class Manifest(Section):
    """A policy trained on an env other than the trading one has `network` and `env` alone."""

    format_version: int = FORMAT_VERSION
    network: NetworkSpec
    features: FeatureSpec | None = None
    account: AccountSettings = AccountSettings()
    rules: RuleSettings = RuleSettings()
    reward: RewardSettings = RewardSettings()  # a record: acting computes no reward
    data: DataSpec | None = None
    env: EnvSpec | None = None
    book: BookSettings | None = None
    ancestors: tuple[str, ...] = ()  # the fingerprints of those it was started from, oldest first

    @property
    def imports(self) -> dict[str, str]:
        """The user's own code that acting runs, as `module:name`, by setting."""
        paths = {
            "rules.mask_function": self.rules.mask_function,
            "algorithm.network": network_name(self.network.name),
            **function_paths(self.features.features if self.features else ()),
        }
        if module := self.network.rl_module:
            kind = paths.pop("algorithm.network")
            paths["its RLModule"] = None if kind in _OWN_MODULES else kind
            paths["its catalog"] = module.catalog
        return {setting: path for setting, path in paths.items() if path and ":" in path}

    @property
    def temperature(self) -> float:
        """Of the softmax that gives a decision's confidence."""
        return float(self.rules.confidence_temperature if self.network.algorithm == "dqn" else 1)

    def identity(self) -> bytes:
        """Its settings as format 1 wrote them, so that a policy keeps its fingerprint."""
        unused: dict[str, Any] = {
            name: {
                key
                for key, field in type(section).model_fields.items()
                if key not in first.split()
                and getattr(section, key) == section.ADDED.get(key, field.default)
            }
            for name, first in _FIRST_KEYS.items()
            if (section := getattr(self, name))
        }
        unused.get("data", set()).update(("feature_ranges", "timetables"))
        first_format = self.model_copy(update={"format_version": 1})
        later = ("env", "book", "ancestors")
        absent: dict[str, Any] = {name: True for name in later if not getattr(self, name)}
        return first_format.model_dump_json(exclude=unused | absent).encode()


def trading_manifest(network: NetworkSpec, settings: MarketSettings, dataset: Dataset) -> Manifest:
    spacings = find_spacings(dataset.bars)
    alike = [spacing.interval for spacing in spacings] == [dataset.interval]
    return Manifest(
        network=network,
        features=dataset.spec,
        account=with_bars_per_year(settings, dataset.bars, dataset.spans["train"]),
        rules=settings.rules,
        reward=settings.reward,
        book=settings.book,
        data=DataSpec(
            settings=settings.data.shareable(),
            fingerprint=dataset.bars_fingerprint,
            trading_fingerprints=dataset.trading_fingerprints,
            periods=dataset.spans,
            interval=dataset.interval,
            volatility=dataset.volatility,
            odd_runs=spacings[0].odd_runs if alike else (0, 0),
            spacings=() if alike else spacings,
            membership=bool(settings.book) and MEMBERSHIP in dataset.bars.columns,
            futures_columns=_futures_columns(dataset.bars),
            feature_ranges=find_ranges(dataset),
            timetables=find_timetables(dataset, bool(settings.book), alike),
        ),
    )


def _futures_columns(bars: Bars) -> dict[str, tuple[str, ...]]:
    """For each future, those of the two that its bars have, and so a request's must."""
    found: dict[str, tuple[str, ...]] = {}
    for i, symbol in enumerate(bars.symbols):
        if bars.futures and bars.futures.symbols[i]:
            own, close = bars.futures.take(bars.rows(i)), bars.unrolled.close[bars.rows(i)]
            has = {ADJUSTED: (own.adj_close != close).any(), CONTRACT: own.contract.any()}
            found[symbol] = tuple(name for name in has if has[name] or has[CONTRACT])
    return found
