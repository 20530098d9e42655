"""The `walk_forward` section of an experiment, and the metrics that rank policies."""

import re
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from rllib_masked_trading.settings import Flat, Section

METRICS = ("objective", "sharpe", "sortino", "total_return")


def _check_metric(metric: str) -> str:
    if metric in METRICS or re.fullmatch(r"(min|max):\S.{0,199}", metric):
        return metric
    name = metric[:40].strip("+- ") or "NAME"
    raise ValueError(
        f"give {', '.join(METRICS)}, not {metric!r:.60}. For a number in an env's last info, say "
        f"which way is better: min:{name} or max:{name}"
    )


Metric = Annotated[str, AfterValidator(_check_metric)]


class WalkForwardSettings(Section):
    """Read by `walk-forward` alone, which ignores `data.split`."""

    ADDED: ClassVar[Flat] = {"warm_start": False}

    folds: int = Field(4, ge=1, le=200)
    """The number of test periods. Each is traded by a policy that was trained on earlier bars."""
    test: float = Field(0.5, gt=0, lt=1)
    """The final fraction of the time span, which the folds' test periods divide equally."""
    mode: Literal["expanding", "rolling"] = "expanding"
    """Train on all earlier bars, or on a rolling window as long as the first fold's."""
    validation: float = Field(0.2, gt=0, lt=1)
    """The final fraction of a fold's earlier bars, which selects its best checkpoint."""
    gap: int | None = Field(None, ge=0, le=10**6)
    """Bars left out before validation and before test (an embargo). Default: the forecaster's
    horizon. Raise it if one of `data.columns` was fitted to labels that look further ahead."""
    seeds: int = Field(3, ge=1, le=100)
    """How many times each fold is trained, with seeds counting up from `run.seed`."""
    warm_start: bool = False
    """Start each fold from the weights and scaling of the one before."""
