"""A policy on disk."""
