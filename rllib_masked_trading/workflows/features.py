"""`load_features`: what a policy would see of each bar, before scaling. It needs no Ray."""

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd

from rllib_masked_trading.data.dataset.planning import checked_bars, plan_features
from rllib_masked_trading.data.reading.load import read_bars, row_names
from rllib_masked_trading.experiment import Experiment


def load_features(
    experiment: Experiment | Mapping[str, Any] | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """The unscaled features, with a row for each bar in the order of `load_bars`.

    The columns are `timestamp` (UTC), `symbol`, each of `data.features` and each of
    `data.columns`. A feature is NaN until enough bars have come before it.
    """
    experiment = Experiment.load(experiment, overrides)
    experiment.require_market("load_features")
    bars = read_bars(experiment.data)
    spec = plan_features(experiment.suited_to(bars).data, bars)
    features = dict(zip(spec.labels, spec.raw(checked_bars(spec, bars)), strict=True))
    frame = pd.DataFrame(row_names(bars) | features, copy=False)
    frame.attrs["notes"] = list(bars.notes)
    return frame
