"""The user's own functions, named by import path."""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rllib_masked_trading.errors import UserError

IF_TRUSTED = "if you trust it, pass allow_imports=True (--allow-imports on the command line)"


def import_function(path: str, setting: str) -> Callable[..., Any]:
    module, name = path.split(":")
    try:
        function = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{setting}: cannot import {path} ({error}); put the module in the working directory "
            "or on PYTHONPATH. For training, it may also lie beside the experiment file"
        ) from None
    if not callable(function):
        raise UserError(f"{setting}: the module {module} has no function {name}")
    return function


@contextmanager
def importing_from(folder: Path, but_not: Sequence[Path]) -> Iterator[None]:
    """In here modules are found in `folder` too, and any that lies in `but_not` is refused.

    Leaving a folder off the path would not do: `runs.theirs.code` reaches it from above.
    """
    guard = _Refusing([each.resolve() for each in but_not])
    sys.meta_path.insert(0, guard)
    sys.path.append(entry := str(folder))
    try:
        yield
    finally:
        sys.meta_path.remove(guard)
        del sys.path[~sys.path[::-1].index(entry)]


class _Refusing:
    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> None:
        file = getattr(PathFinder.find_spec(name, path), "origin", None)
        if file and any(map(Path(file).resolve().is_relative_to, self._folders)):
            raise UserError(f"this would run {file}, which lies in the run's folder; {IF_TRUSTED}")
