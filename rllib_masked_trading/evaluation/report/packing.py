"""Arrays as a page holds them, in about a tenth of their length as JSON. packing.js undoes it."""

import base64
import gzip

import numpy as np
from numpy.typing import ArrayLike


def packed(values: np.ndarray) -> dict[str, str]:
    """The first byte of every value, then the second, and so on, each less the byte before it.

    Neighbours in a series share their leading bytes, so that leaves runs of zeros to compress.
    """
    kind = values.dtype.str[1:]
    planes = np.frombuffer(values.astype(f"<{kind}").tobytes(), "u1").reshape(-1, values.itemsize)
    changes = np.diff(planes.T.ravel(), prepend=np.uint8(0))
    data = gzip.compress(changes.tobytes(), 4, mtime=0)
    return {"packed": kind, "data": base64.b64encode(data).decode()}


def floats(values: ArrayLike) -> np.ndarray:
    """In single precision, unless that would lose a digit before the point."""
    array = np.asarray(values, "f8")
    return array if (np.abs(array) > 2**24).any() else array.astype("f4")


def milliseconds(time: np.ndarray) -> np.ndarray:
    return time / 1000
