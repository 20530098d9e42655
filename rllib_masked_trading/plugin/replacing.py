"""Putting something of ours in the place of a library's own, for the length of a block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()
# By owner and name: the original, and then the value of each block that is open.
_layers: dict[tuple[object, str], dict[object, object]] = {}
_lock = threading.Lock()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Blocks may nest, or overlap in threads. The last to end puts the original back."""
    block = object()
    with _lock:
        layers = _layers.setdefault((owner, name), {None: vars(owner).get(name, _ABSENT)})
        layers[block] = value
        setattr(owner, name, value)
    try:
        yield
    finally:
        with _lock:
            del layers[block]
            *older, newest = layers.values()
            if newest is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, newest)
            if not older:
                del _layers[owner, name]
