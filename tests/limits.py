"""Real refusals from the operating system, inside the test's own process."""

import ctypes
import os
import resource
import sys
from contextlib import contextmanager

import pytest

_VERSION_3, _OVERRIDES = 0x20080522, 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH


@contextmanager
def forbidden(path):
    """Nobody may read `path`. Root gives up, for this thread, its right to read all the same."""
    mode = path.stat().st_mode
    path.chmod(0)
    try:
        with _as_any_user():
            yield
    finally:
        path.chmod(mode)


@contextmanager
def _as_any_user():
    if os.geteuid():
        yield
        return
    if sys.platform != "linux":
        pytest.skip("root can read every file")
    libc, header, sets = (
        ctypes.CDLL(None),
        (ctypes.c_uint32 * 2)(_VERSION_3),
        (ctypes.c_uint32 * 6)(),
    )
    assert libc.capget(header, sets) == 0
    effective = sets[0]
    sets[0] &= ~_OVERRIDES
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        assert libc.capset(header, sets) == 0


@contextmanager
def largest_file(size):
    """A write beyond `size` bytes fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
