"""The user's own functions, named by import path."""

import importlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rllib_masked_trading.errors import UserError

IF_TRUSTED = "if you trust it, pass allow_imports=True (--allow-imports on the command line)"
_IMPORT_PATH = re.compile(r"(?<![\w.-])\w[\w.-]*:[^\W\d]\w*")


def import_paths_in(settings: object) -> set[str]:
    """All that `import_function` would take, anywhere in JSON values that no field describes."""
    return set(_IMPORT_PATH.findall(json.dumps(settings, ensure_ascii=False)))


def import_function(path: str, setting: str) -> Callable[..., Any]:
    if not _IMPORT_PATH.fullmatch(path):
        raise UserError(f"{setting}: write it as module:name, not {path!r:.200}")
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


def allow_imports_from(*folders: Path) -> None:
    """Let the user's own code be found there. Installed packages still come first."""
    sys.path += [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]


@contextmanager
def importing_from(folder: Path, but_not: Sequence[Path]) -> Iterator[None]:
    """In here modules are found in `folder` too, and any that lies in `but_not` is refused.

    Leaving a folder off the path would not do: `runs.theirs.code` reaches it from above. So does
    `runs.code` reach what was unpacked beside it, so a package that holds one is refused as well.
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
        if not (spec := PathFinder.find_spec(name, path)):
            return
        for place in spec.submodule_search_locations or [spec.origin or ""]:
            own = Path(place).resolve()
            if any(own.is_relative_to(run) or run.is_relative_to(own) for run in self._folders):
                raise UserError(
                    f"this would import {place}, which may have come with the run; {IF_TRUSTED}"
                )
