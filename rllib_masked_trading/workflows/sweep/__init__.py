"""Many trainings under Tune: sweeps and walk-forward."""

from rllib_masked_trading.workflows.sweep.settings import Sweep

__all__ = ["Sweep"]  # `tune` takes one, so its released import path stays
