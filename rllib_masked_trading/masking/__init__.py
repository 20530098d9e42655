"""Action masks: checks, masked distributions and adapters for Gymnasium envs."""
