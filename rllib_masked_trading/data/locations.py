"""Where a source lies: the overrides that name one, and paths made absolute."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rllib_masked_trading.settings import apply_overrides

_SERIES_KEY = r"(data\.context|account\.fx)\.[^.]+"
_SOURCE_KEY = rf"(data|{_SERIES_KEY})\.source"


def overridden(sections: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`apply_overrides`, for which a context that is a bare source stands for `{source: ...}`.
    So its delay can be set, and another file keeps the delay that it had."""
    bare = {}
    for section, key in (("data", "context"), ("account", "fx")):
        series = own.get(key) if isinstance(own := sections.get(section), Mapping) else None
        for name, entry in series.items() if isinstance(series, Mapping) else ():
            if not isinstance(entry, Mapping):
                bare[f"{section}.{key}.{name}"] = {"source": entry}
    return apply_overrides(apply_overrides(sections, bare), _by_source(overrides))


def counted_from(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides that were written in a file in `folder`, with their local sources made absolute."""
    return {
        key: absolute(value, folder) if re.fullmatch(_SOURCE_KEY, key) and value else value
        for key, value in _by_source(overrides).items()
    }


def _by_source(overrides: Mapping[str, Any]) -> dict[str, Any]:
    bare = (key for key in overrides if re.fullmatch(_SERIES_KEY, key))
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
