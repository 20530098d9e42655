"""Where a source lies: the overrides that name one, and paths made absolute."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rllib_masked_trading.settings import apply_overrides

_SOURCE_KEY = r"data(\.context\.[^.]+)?\.source"


def overridden(sections: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`apply_overrides`, for which a context that is a bare source stands for `{source: ...}`.
    So its delay can be set, and another file keeps the delay that it had."""
    data = sections.get("data")
    context = data.get("context") if isinstance(data, Mapping) else None
    entries = context.items() if isinstance(context, Mapping) else ()
    bare = {f"data.context.{k}": {"source": v} for k, v in entries if not isinstance(v, Mapping)}
    return apply_overrides(apply_overrides(sections, bare), _by_source(overrides))


def counted_from(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides that were written in a file in `folder`, with their local sources made absolute."""
    return {
        key: absolute(value, folder) if re.fullmatch(_SOURCE_KEY, key) and value else value
        for key, value in _by_source(overrides).items()
    }


def _by_source(overrides: Mapping[str, Any]) -> dict[str, Any]:
    bare = (key for key in overrides if re.fullmatch(r"data\.context\.[^.]+", key))
    longer = {key: f"{key}.source" for key in bare if not isinstance(overrides[key], Mapping)}
    return {longer.get(key, key): value for key, value in overrides.items()}


def absolute(source: Any, folder: Path) -> Any:
    if not is_local(source):
        return source
    source = os.path.expanduser(source)
    path = os.path.abspath(folder / source)
    if glob.has_magic(source) and not os.path.exists(path):
        path = os.path.normpath(os.path.join(glob.escape(os.path.abspath(folder)), source))
    return path


def is_local(source: object) -> bool:
    """Whether `source` is a path or glob on this machine."""
    return (
        isinstance(source, str)
        and "://" not in source
        and not source.startswith(("sample:", "synthetic:"))
    )
