"""Counting a look at a stored policy, on this machine or at a URI."""

import os
from pathlib import Path

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.report import backtest_history
from rllib_masked_trading.workflows.storage.folders import (
    fetched,
    is_remote,
    joined,
    output_folder,
    resolved,
)


def count_look(policy: str | Path, backtest: Backtest) -> tuple[int | None, bool]:
    """Its number, and whether later looks will know of it. None if the policy's folder is gone."""
    path, is_file = resolved(policy)
    home = backtest_history.home(path, is_file)
    if is_remote(policy):
        return _count_at(joined(policy, os.path.relpath(home, path)), backtest)
    if not home.is_dir():
        return None, True
    try:
        return backtest_history.record(home, backtest), True
    except OSError:
        return backtest_history.number_of(home, backtest)[0], False


def _count_at(uri: str | Path, backtest: Backtest) -> tuple[int, bool]:
    number, on_record = backtest_history.number_of(fetched(uri, backtest_history.SOURCES), backtest)
    if on_record:
        return number, True
    try:
        with output_folder(uri, resume=True, only=backtest_history.SOURCES) as folder:
            return backtest_history.record(folder.path, backtest), True
    except (OSError, UserError):
        return number, False
