"""A policy behind HTTP, on Ray Serve."""
