"""Backtests, their statistics and the report."""
