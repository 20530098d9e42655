"""Brokers: the interface, and the built-in ones."""
