"""Everything that a simulator needs, in a few arrays that Ray can share without copying."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market import records
from rllib_masked_trading.market.hooks import Hook, import_function
from rllib_masked_trading.market.kernel import ACCOUNT_FEATURES, MODULUS, Array
from rllib_masked_trading.market.settings import MarketSettings

EPISODE_LENGTH = 256


class Step(NamedTuple):
    """Where a step writes, with a row for each env.

    After `restart`, an env that ended shows its new episode in `observation` and `mask`, and the
    old one's end in `final_observation` and `final_mask`.
    """

    observation: Array
    mask: Array
    label: Array  # of `observation`, for the forecaster; NaN where there is none
    reward: Array
    raw_reward: Array
    terminated: Array
    truncated: Array
    final_observation: Array
    final_mask: Array


@dataclass(frozen=True)
class Market:
    tape: np.ndarray
    features: np.ndarray
    spans: np.ndarray
    levels: np.ndarray
    terms: np.ndarray
    window: int
    episode_length: int  # 0 runs each episode through a whole span
    horizon: int  # of the forecaster's label; 0 for none
    reward_scale: float
    mask_function: Hook | None
    reward_function: Hook | None
    columns: dict[str, np.ndarray]  # for those two functions

    @classmethod
    def build(
        cls,
        settings: MarketSettings,
        dataset: Dataset,
        split: str = "train",
        episode_length: int = EPISODE_LENGTH,
        horizon: int = 0,
    ) -> Self:
        account, rules, reward = settings.account, settings.rules, settings.reward
        tape = records.make_tape(dataset.bars, rules, dataset.interval)
        records.check_tape(tape, rules, dataset.interval)
        return cls(
            tape=tape,
            features=dataset.features,
            spans=_spans(dataset, split),
            levels=records.make_levels(account, rules),
            terms=records.make_terms(account, rules, dataset.volatility, reward.drawdown_penalty),
            window=dataset.spec.window,
            episode_length=episode_length,
            horizon=horizon,
            reward_scale=reward.scale or 1 / (dataset.volatility * account.leverage),
            mask_function=_imported(rules.mask_function, "rules.mask_function"),
            reward_function=_imported(reward.function, "reward.function"),
            columns=dataset.bars.columns if rules.mask_function or reward.function else {},
        )

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # RLlib copies configs many times over, and nothing writes to a market

    @property
    def observation_size(self) -> int:
        return self.window * self.features.shape[1] + ACCOUNT_FEATURES

    def world(self) -> tuple:
        """What the kernel reads. Read-only, as Ray's shared copies are, so it compiles once."""
        arrays = [a.view() for a in (self.tape, self.features, self.spans, self.levels, self.terms)]
        for array in arrays:
            array.flags.writeable = False
        return (*arrays, self.episode_length, self.horizon)

    def new_episodes(self, count: int, seed: np.random.SeedSequence) -> np.ndarray:
        episodes = np.zeros(count, records.EPISODE)
        episodes["random"] = np.random.default_rng(seed).integers(1, MODULUS, count)
        return episodes

    def new_step(self, count: int) -> Step:
        """Arrays for a step, with rewards in full precision."""
        observations = np.zeros((2, count, self.observation_size), np.float32)
        masks = np.zeros((2, count, len(self.levels)), bool)
        rewards, flags = np.zeros((2, count)), np.zeros((2, count), bool)
        label = np.zeros(count, np.float32)
        return Step(
            *(observations[0], masks[0], label, rewards[0], rewards[1]),
            *(flags[0], flags[1], observations[1], masks[1]),
        )


def _imported(path: str | None, setting: str) -> Hook | None:
    return import_function(path, setting) if path else None


def _spans(dataset: Dataset, split: str) -> np.ndarray:
    if split not in dataset.periods:
        raise UserError(f"split must be one of {', '.join(dataset.periods)}, not {split!r}")
    rows = dataset.periods[split]
    rows = rows[rows[:, 0] >= 0]
    if not len(rows):
        raise UserError(f"the {split} period has no bars to trade; change data.split")
    spans = np.zeros(len(rows), records.SPAN)
    spans["first"], spans["last"] = rows.T
    starts = spans["last"] - spans["first"]
    spans["before"] = np.cumsum(starts) - starts
    return spans
