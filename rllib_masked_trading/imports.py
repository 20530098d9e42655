"""The user's own functions, named by import path."""

import importlib
from collections.abc import Callable
from typing import Any

from rllib_masked_trading.errors import UserError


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
