"""What the user is told: notes, idle settings, and progress on a terminal or in a log."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rllib_masked_trading.evaluation.report.console import printable
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.workflows.train.callbacks import Callback, Metrics

LOG_LINES = 10


def show_notes(notes: Iterable[str], shown: bool) -> None:
    """Before training, while a fault in the bars is still cheap to mend."""
    for note in notes if shown else ():
        print(printable(note), file=sys.stderr)


def warn_of_unused_keys(experiments: Sequence[Experiment], whole: str) -> None:
    """One warning for each key that was changed, and that none of `experiments` uses.

    Call it from the public function, so that the warning points at the user's own line.
    """
    names = " or ".join(sorted({experiment.algorithm.name for experiment in experiments}))
    for key in dict.fromkeys(key for each in experiments for key in each.idle_keys()):
        if not any(experiment.uses(key) for experiment in experiments):
            warnings.warn(f"{key} has no effect in this {whole} of {names}", stacklevel=3)


def _describe(metrics: Metrics, total: int) -> str:
    return f"{metrics['steps']:,} / {total:,} steps, {metrics['steps_per_second']:,.0f} steps/s"


class _Bar(Callback):
    def __init__(self, bar: Progress, total: int) -> None:
        self._bar, self._total = bar, total
        self._task = bar.add_task("starting", total=total)

    def on_iteration(self, metrics: Metrics) -> None:
        description = _describe(metrics, self._total)
        self._bar.update(self._task, completed=metrics["steps"], description=description)


class _Lines(Callback):
    def __init__(self, total: int) -> None:
        self._total, self._printed = total, -1

    def on_iteration(self, metrics: Metrics) -> None:
        part = int(metrics["steps"] * LOG_LINES // self._total)
        if part > self._printed:
            print(f"Training: {_describe(metrics, self._total)}", flush=True)
        self._printed = part


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callback]:
    console = Console()
    if shown and console.is_terminal:
        columns = ("Training", BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        with Progress(*columns, console=console) as bar:
            yield _Bar(bar, total)
    else:
        yield _Lines(total) if shown else Callback()
