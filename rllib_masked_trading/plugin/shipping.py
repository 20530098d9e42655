"""Getting a user's code to workers that may not have the user's files."""

import os
import sys
import sysconfig
from pathlib import Path

from ray import cloudpickle


def send_by_value(code: object) -> None:
    """From now on, pickle whole what is defined in this function's or class's module, and in the
    modules beside it, unless pip installed them or they are ours."""
    file = getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None)
    libraries = tuple(sysconfig.get_paths()[kind] for kind in ("stdlib", "purelib", "platlib"))
    if not file or file.startswith((*libraries, str(Path(__file__).parents[1]) + os.sep)):
        return
    for module in list(sys.modules.values()):
        other = getattr(module, "__dict__", {}).get("__file__") or ""
        beside = other.endswith(".py") and Path(other).parent == Path(file).parent
        if other == file or (beside and not hasattr(module, "__path__")):
            cloudpickle.register_pickle_by_value(module)
