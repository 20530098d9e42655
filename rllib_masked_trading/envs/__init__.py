"""What a rollout steps."""
