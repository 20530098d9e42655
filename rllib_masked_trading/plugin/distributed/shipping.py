"""Getting a user's code to workers that may not have the user's files."""

import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import rllib_masked_trading


def users_modules(names: Iterable[str]) -> dict[str, Path]:
    """The file or folder of these modules' packages, and of every imported module or package
    beside them, unless pip installed them."""
    named = {name.partition(".")[0] for name in names}
    places = {name: place for name in list(sys.modules) if named and (place := _place(name))}
    installed = {Path(folder) for folder in sysconfig.get_paths().values()}
    ours = {rllib_masked_trading.__name__, "__main__"}
    folders = {places[name].parent for name in named & places.keys() - ours} - installed
    return {name: at for name, at in places.items() if at.parent in folders and name not in ours}


def _place(name: str) -> Path | None:
    """The file or folder of an imported top-level module."""
    spec = None if "." in name else getattr(sys.modules[name], "__spec__", None)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec and spec.has_location else None


def send_by_value(*code: object) -> None:
    """From now on, pickle these functions or classes whole, with the user's code that they use."""
    from ray import cloudpickle

    for name in users_modules(getattr(each, "__module__", "") for each in code if each):
        cloudpickle.register_pickle_by_value(sys.modules[name])
