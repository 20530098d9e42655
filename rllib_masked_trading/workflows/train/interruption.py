"""What would end a run unsaved, held back until its iteration is over."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from rllib_masked_trading.workflows.cluster import restoring_handlers
from rllib_masked_trading.workflows.train.callbacks import Callback, Metrics, Validation

Event = TypeVar("Event")


@dataclass
class Interruption(Callback):
    """Stops the loop once there is a `cause`, which its owner raises after saving."""

    cause: BaseException | None = None

    def on_iteration(self, metrics: Metrics) -> bool:
        return self.cause is not None

    def on_validation(self, validation: Validation) -> bool:
        return self.cause is not None


@dataclass
class Guarded(Callback):
    """A user's callback. A tracker that is down must not cost hours of training."""

    callback: Callback
    interruption: Interruption

    def on_iteration(self, metrics: Metrics) -> bool | None:
        return self._call(self.callback.on_iteration, metrics)

    def on_validation(self, validation: Validation) -> bool | None:
        return self._call(self.callback.on_validation, validation)

    def _call(self, method: Callable[[Event], bool | None], event: Event) -> bool | None:
        try:
            return method(event)
        except Exception as error:
            self.interruption.cause = self.interruption.cause or error
            return None


@contextmanager
def deferred_signals() -> Iterator[Interruption]:
    """Make Ctrl-C and SIGTERM the cause of an interruption. A second Ctrl-C acts at once."""
    interruption = Interruption()
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        stop = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        interruption.cause = interruption.cause or stop

    with restoring_handlers(signal.SIGINT, signal.SIGTERM) as handlers:
        for number in handlers:
            signal.signal(number, note)
        yield interruption
