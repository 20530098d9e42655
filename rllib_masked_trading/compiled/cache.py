"""Compiled functions on disk: never stale, and made once however many processes want them."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from rllib_masked_trading.compiled.families import family_of
from rllib_masked_trading.compiled.fingerprint import fingerprint


class Caching:
    """Finds its cache at its first call, when all that it names is defined."""

    files: type["Files"]
    py_func: Any
    targetoptions: dict[str, Any]

    def compile(self, sig: Any) -> Any:
        with global_compiler_lock:
            if not isinstance(self._cache, Files):  # type: ignore[has-type]
                if not (files := _open(self.files, self.py_func, self.targetoptions)):
                    return super().compile(sig)  # type: ignore[misc]
                self._cache = files
            # Without the lock, two processes could also file different signatures as one.
            with self._cache.lock:
                return super().compile(sig)  # type: ignore[misc]


class Files:
    """Named by a fingerprint, and so free of the paths and times that copying code changes."""

    cache_path: str
    _impl: Any

    def __init__(self, function: Any, options: dict[str, Any], usual: str) -> None:
        """It reads the `usual` folder even if it must write elsewhere, as in a read-only image."""
        super().__init__(function)  # type: ignore[call-arg]
        if numba.config.CACHE_DIR and _can_write(folder := _folder_of(function)):
            self._cache_path = folder
        name = f"{function.__name__}-{fingerprint(function, sorted(options.items()))}"
        if function.__closure__:  # or two from one factory could be loaded under the same symbol
            function.__qualname__ = name.replace("-", "_")
        self._cache_file = IndexDataCacheFile(self.cache_path, name, None)
        self._usual_file = IndexDataCacheFile(usual, name, None)
        self.lock = FileLock(Path(self.cache_path, f"{name}.lock"))

    def _index_key(self, sig: Any, codegen: Any) -> tuple:
        return sig, codegen.magic_tuple()

    def _keys(self, sig: Any, codegen: Any) -> list[tuple]:
        """Of all the code that would serve, the best first."""
        return [self._index_key(sig, codegen)]

    def _load_overload(self, sig: Any, context: Any) -> Any:
        keys = self._keys(sig, context.codegen())
        for key, file in product(keys, (self._cache_file, self._usual_file)):
            with suppress(OSError):
                if (data := file.load(key)) is not None:
                    return self._impl.rebuild(context, data)
        return None


class _FunctionFiles(Files, FunctionCache):
    def _keys(self, sig: Any, codegen: Any) -> list[tuple]:
        own, (triple, _, features) = super()._keys(sig, codegen), codegen.magic_tuple()
        return [*own, (sig, (triple, *family))] if (family := family_of(features)) else own


class Cached(Caching, CPUDispatcher):
    files = _FunctionFiles


def _open(kind: type[Files], function: Any, options: dict[str, Any]) -> Files | None:
    usual = _folder_of(function)
    try:
        return kind(function, options, usual)
    except RuntimeError:  # Numba can write neither beside the source nor in the home folder
        given, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _private_folder()
    try:
        return kind(function, options, usual)
    except RuntimeError:  # nor there; or the function has no file
        return None
    finally:
        numba.config.CACHE_DIR = given


def _folder_of(function: Any) -> str:
    if numba.config.CACHE_DIR:  # by its module, so the copy that `submit` ships finds the image's
        return os.path.join(numba.config.CACHE_DIR, str(function.__module__))
    return str(Path(function.__code__.co_filename).absolute().parent / "__pycache__")


def _can_write(folder: str) -> bool:
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    return os.access(folder, os.W_OK)


@cache
def _private_folder() -> str:
    """One among the temporary files that only this user can write to, or "" if there is none.

    The cache holds code, so a folder or a link that someone else has put there is never read.
    """
    try:
        folder = Path(tempfile.gettempdir(), f"masked-trading-compiled-{os.geteuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return ""
    own = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
    shut = not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return str(folder) if own and shut and os.access(folder, os.W_OK) else ""
