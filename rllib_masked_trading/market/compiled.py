"""Compiling CPU loops over the kernel, with a disk cache that cannot go stale."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

_SHARED_SOURCES = (
    *("market/records.py", "market/ledger.py", "market/rules.py", "market/kernel.py"),
    "policy/scoring.py",
)

# For the kernel's functions. They stay plain Python, and compiled loops take them in whole.
inlined = register_jitable(forceinline=True)


@cache
def _digest() -> str:
    package = Path(__file__).parents[1]
    sources = b"".join((package / name).read_bytes() for name in _SHARED_SOURCES)
    return hashlib.sha256(sources).hexdigest()[:12]


def compiled(function: Any = None, *, allocates: bool = True) -> Callable[..., Any]:
    """`numba.njit`, cached.

    Numba notices edits only in a function's own file, and would keep running old accounting after
    an upgrade. It files its cache by name, so the name carries a hash of the shared sources.

    A function that allocates no array can do without reference counts, which would otherwise
    cost more than the accounting.
    """
    if function is None:
        return partial(compiled, allocates=allocates)
    function.__qualname__ += f"_{_digest()}"
    return numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=allocates)(function)
