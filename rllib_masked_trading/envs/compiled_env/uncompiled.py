"""Records and arrays that behave in plain Python as they do in compiled code."""

from typing import Any

import numpy as np

from rllib_masked_trading.compiled import inlined_for


def as_compiled(value: Any) -> Any:
    """A record's fields are also attributes, and a whole number of any width is read as a wide
    one, so that a sum of bytes does not wrap round. Compiled, this does nothing."""
    if isinstance(value, np.void):
        return _Record(value)
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(as_compiled, value))
    is_array = hasattr(value, "shape") and not isinstance(value, np.generic)
    # `np.asarray` would lose the fields of an array of the CUDA simulator's.
    return value.__array__().view(_Array) if is_array else value


@inlined_for(as_compiled)
def _unchanged(value: Any) -> Any:
    return lambda value: value


class _Array(np.ndarray):
    def __getitem__(self, index: Any) -> Any:
        return as_compiled(super().__getitem__(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value._record if isinstance(value, _Record) else value)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return as_compiled(np.asarray(array)[()])


class _Record:
    _record: np.void

    def __init__(self, record: np.void) -> None:
        self.__dict__["_record"] = record

    def __getitem__(self, name: str) -> Any:
        return as_compiled(self._record[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self._record[name] = value._record if isinstance(value, _Record) else value

    __getattr__, __setattr__ = __getitem__, __setitem__

    def __repr__(self) -> str:
        return repr(self._record)
