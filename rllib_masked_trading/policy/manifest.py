"""The contents of policy.json."""

from typing import Any, Literal

from pydantic import Field

from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.market.settings import (
    AccountSettings,
    MarketSettings,
    RewardSettings,
    RuleSettings,
)
from rllib_masked_trading.policy.spacing import odd_runs
from rllib_masked_trading.settings import Section

FORMAT_VERSION = 1


class NetworkSpec(Section):
    """What the weights do not say about themselves."""

    algorithm: Literal["ppo", "a2c", "dqn"]
    observation_size: int = Field(ge=1)
    actions: int = Field(ge=1)
    activation: Literal["relu", "tanh"]
    dueling: bool = False


class DataSpec(Section):
    """The bars that a policy was trained on."""

    settings: dict[str, Any]  # the experiment's `data` section, to read them again
    fingerprint: str
    periods: dict[str, tuple[int, int]]  # train, validation and test, as `Dataset.spans`
    interval: int = Field(gt=0)  # microseconds
    volatility: float = Field(gt=0)
    odd_runs: tuple[int, int] = (0, 0)  # see policy/spacing.py


class Manifest(Section):
    """A policy trained on an env other than the trading one has `network` alone."""

    format_version: int = FORMAT_VERSION
    network: NetworkSpec
    features: FeatureSpec | None = None
    account: AccountSettings = AccountSettings()
    rules: RuleSettings = RuleSettings()
    reward: RewardSettings = RewardSettings()  # a record: acting computes no reward
    data: DataSpec | None = None


def trading_manifest(network: NetworkSpec, settings: MarketSettings, dataset: Dataset) -> Manifest:
    return Manifest(
        network=network,
        features=dataset.spec,
        account=settings.account,
        rules=settings.rules,
        reward=settings.reward,
        data=DataSpec(
            settings=settings.data.shareable(),
            fingerprint=dataset.fingerprint,
            periods=dataset.spans,
            interval=dataset.interval,
            volatility=dataset.volatility,
            odd_runs=odd_runs(dataset.bars, dataset.interval),
        ),
    )
