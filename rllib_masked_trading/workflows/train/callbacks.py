"""What the training loop tells those who watch it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pandas as pd

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.episode_metric import merit
from rllib_masked_trading.policy.policy import Policy

Metrics = dict[str, float]  # a line of result.json


@dataclass(frozen=True)
class Validation:
    """A policy's backtest on the validation period, or an env's greedy episodes."""

    steps: int
    score: float
    """By `run.metric`, after costs. Higher is better, so a `min:` number has its sign turned."""
    is_best: bool
    """Whether it beat every earlier validation of the run."""
    policy: Policy = field(repr=False)
    returns: pd.Series = field(repr=False)
    """Of the whole account, by time; or of each episode."""
    unfinished: int = 0
    """Under a `min:` or `max:` metric, the episodes that did not terminate. Fewer always win."""

    @property
    def merit(self) -> float:
        return merit(self.score, self.unfinished)


class Callback:
    """Override either method, and give an instance to `train`. Returning True stops the run."""

    def on_iteration(self, metrics: Metrics) -> bool | None:
        """After each iteration, with its line of result.json."""
        return None

    def on_validation(self, validation: Validation) -> bool | None:
        """After `on_iteration`, if that iteration ended in a validation."""
        return None


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    if not isinstance(callbacks, Iterable):
        raise UserError(f"callbacks takes a list; write callbacks=[...], not {callbacks!r:.80}")
    checked = list(callbacks)
    for callback in checked:
        if not isinstance(callback, Callback):
            raise UserError(
                "each of callbacks must be an instance of a subclass of "
                f"rllib_masked_trading.Callback, and {callback!r:.80} is not"
            )
        if all(
            getattr(getattr(callback, name), "__func__", None) is getattr(Callback, name)
            for name in ("on_iteration", "on_validation")
        ):
            raise UserError(
                f"the callback {type(callback).__name__} would never be called; give it a method "
                "on_iteration or on_validation"
            )
    return checked
