"""Saving, loading and acting with a trained policy."""
