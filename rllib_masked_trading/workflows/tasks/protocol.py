"""`Task`: all that a workflow may ask of what it trains on. Only `configure` needs Ray."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol, Self

import pandas as pd

from rllib_masked_trading.data.periods import Span
from rllib_masked_trading.evaluation.report.about import Origin
from rllib_masked_trading.evaluation.statistics.overfitting import BlockSums
from rllib_masked_trading.evaluation.wording import History, Summary
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import Manifest, NetworkSpec
from rllib_masked_trading.settings import Flat

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.rllib.config import ArrayConfig


class MisfitError(Exception):
    """Says how a task differs from the one that an earlier policy learned."""


class Search(NamedTuple):
    """A finished sweep. Its trials stand in the order of their rank."""

    figures: Summary  # under "sweep" in its summary
    trials: Sequence[Summary]
    histories: Sequence[History]
    returns: pd.DataFrame  # on validation, with a column for each trial
    tries: int  # the checkpoints that were scored
    blocks: Mapping[str, list[list[BlockSums]]]  # of each of them, by trial and seed
    warnings: list[str]


class Scored(NamedTuple):
    score: float
    returns: pd.Series  # behind it
    unfinished: int = 0  # episodes, where the score is a number of their ends


class TestResult(Protocol):
    def write(self, folder: Path, history: History, origin: Origin) -> Summary:
        """A run's report and summary."""

    def write_sweep(self, folder: Path, search: Search, origin: Origin) -> None:
        """Those of the sweep that this policy won."""


class Task(Protocol):
    KIND: ClassVar[str]  # in messages

    @classmethod
    def load(cls, experiment: Experiment) -> Self: ...

    @classmethod
    def load_for_sweep(cls, experiment: Experiment, trials: Sequence[Experiment]) -> Self:
        """One that `for_trial` can fit to each of `trials`, which are checked."""

    @property
    def experiment(self) -> Experiment: ...

    @property
    def fingerprint(self) -> str:
        """A resumed run must find it unchanged."""

    @property
    def fingerprinted(self) -> str:
        """What that is of, in a message."""

    @property
    def notes(self) -> tuple[str, ...]:
        """For the user, on what was read."""

    @property
    def names(self) -> int:
        """How many decisions one step holds."""

    def for_trial(self, experiment: Experiment, periods: Mapping[str, Span] | None = None) -> Self:
        """Under other settings, with nothing read again. `periods` replace `data.split`."""

    def continued_from(self, parent: Manifest) -> Self:
        """As an earlier policy sees it. Raises `MisfitError` if it cannot."""

    def test_seen_by(self, parent: Manifest) -> str | None:
        """If an earlier policy has seen the test, that and its cure, in words."""

    def check(self) -> None:
        """Refuse, before Ray starts, what would fail in an actor."""

    def share(self) -> None:
        """Call it before pickling this for another process."""

    def configure(self, config: "ArrayConfig") -> None:
        """Set the env from which each runner makes its source."""

    def validate(self, policy: Policy) -> Scored | None:
        """None if nothing is kept for validation."""

    def test(self, policy: Policy, run: Path, doubt: str | None = None) -> TestResult | None:
        """None if nothing is kept for a test. `doubt` is a reason to believe no good verdict."""

    def describe(self, network: NetworkSpec) -> Manifest:
        """What a saved policy must know of the task."""

    def seen_by_a_sweep(self) -> Flat:
        """The settings that tell later runs what a sweep's winner was chosen on."""
