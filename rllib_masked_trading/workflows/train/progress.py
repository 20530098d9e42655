"""A progress bar on a terminal, and plain lines in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

Report = Callable[[dict[str, float]], None]
LOG_LINES = 10


def _describe(metrics: dict[str, float], total: int) -> str:
    return f"{metrics['steps']:,} / {total:,} steps, {metrics['steps_per_second']:,.0f} steps/s"


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Report]:
    console = Console()
    if shown and console.is_terminal:
        columns = ("Training", BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
        with Progress(*columns, console=console) as bar:
            task = bar.add_task("starting", total=total)
            yield lambda m: bar.update(task, completed=m["steps"], description=_describe(m, total))
        return
    printed = -1

    def report(metrics: dict[str, float]) -> None:
        nonlocal printed
        part = int(metrics["steps"] * LOG_LINES // total)
        if shown and part > printed:
            print(f"Training: {_describe(metrics, total)}", flush=True)
        printed = part

    yield report
