"""Making a command's start and end short, and saying what a first run waits for."""

import atexit
import gc
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

COMPILING = (
    "Compiling for this CPU. It takes up to a minute, once after an install; later runs start "
    "in seconds."
)


def prepare_process() -> None:
    """For the command alone, as a library should leave its process as it is.

    Torch and Ray make a million objects that live for ever. The collector would walk them again
    and again while they are imported, and once more at the end.
    """
    gc.set_threshold(100_000, 2)
    atexit.register(gc.freeze)


def announce_compiling(training: Sequence[str] = ()) -> None:
    """Say so, once, when Numba does not find a function in its cache.

    For `training`, an experiment and its `--set`s, another core then compiles what comes later.
    """
    _announcer().training = training


@cache
def _announcer() -> Any:
    from numba.core import event

    class Announcer(event.Listener):
        said, training = False, ()

        def on_start(self, compiling: Any) -> None:
            module = compiling.data["dispatcher"].py_func.__module__ or ""
            if not self.said and module.startswith("rllib_masked_trading."):
                self.said = True
                print(COMPILING, file=sys.stderr, flush=True)
                if self.training and (os.cpu_count() or 1) > 1:
                    _compile_aside(self.training)

        def on_end(self, compiling: Any) -> None:
            pass

    event.register("numba:compile", announcer := Announcer())
    return announcer


def _compile_aside(training: Sequence[str]) -> None:
    """Silent, since this process meets and reports whatever would fail there."""
    command = [sys.executable, "-m", "rllib_masked_trading.workflows.precompile", *training]
    nowhere = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)
    threading.Thread(target=process.wait, daemon=True).start()  # or it would stay as a zombie
    atexit.register(process.kill)
