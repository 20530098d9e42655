"""Bars: reading, checking, features and splits."""
