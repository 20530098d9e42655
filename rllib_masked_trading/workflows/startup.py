"""Making a command's start and end short, and saying what a first run waits for."""

import atexit
import gc
import sys
from typing import Any

COMPILING = (
    "Compiling for this CPU. It takes a minute or two, once after an install; later runs start "
    "in seconds."
)


def prepare_process() -> None:
    """For the command alone, as a library should leave its process as it is.

    Torch and Ray make a million objects that live for ever. The collector would walk them again
    and again while they are imported, and once more at the end.
    """
    gc.set_threshold(100_000, 2)
    atexit.register(gc.freeze)


def announce_compiling() -> None:
    """Say so, once, when Numba does not find a function in its cache."""
    from numba.core import event

    class Announcer(event.Listener):
        said = False

        def on_start(self, compiling: Any) -> None:
            module = compiling.data["dispatcher"].py_func.__module__ or ""
            if not self.said and module.startswith("rllib_masked_trading."):
                self.said = True
                print(COMPILING, file=sys.stderr, flush=True)

        def on_end(self, compiling: Any) -> None:
            pass

    event.register("numba:compile", Announcer())
