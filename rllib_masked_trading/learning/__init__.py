"""Networks, losses, replay and the rollout collector, free of Ray."""
