"""Masks for RLlib's own algorithms, on its own runners, learners and buffers."""
