"""Many trainings under Tune: sweeps and walk-forward."""
