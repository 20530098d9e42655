"""Telling the user of settings that have no effect."""

import warnings
from collections.abc import Sequence

from rllib_masked_trading.experiment import Experiment


def warn_of_unused_keys(experiments: Sequence[Experiment], whole: str) -> None:
    """One warning for each key that was changed, and that none of `experiments` uses.

    Call it from the public function, so that the warning points at the user's own line.
    """
    names = " or ".join(sorted({experiment.algorithm.name for experiment in experiments}))
    for key in dict.fromkeys(key for each in experiments for key in each.idle_keys()):
        if not any(experiment.uses(key) for experiment in experiments):
            warnings.warn(f"{key} has no effect in this {whole} of {names}", stacklevel=3)
