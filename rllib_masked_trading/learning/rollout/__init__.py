"""Sampling: a network steps a source, and what happened is kept in arrays."""
