"""A run's metrics: result.json, with one line an iteration, and TensorBoard events beside it."""

import json
import time
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from rllib_masked_trading.evaluation.report.output import read_history
from rllib_masked_trading.files import write_file
from rllib_masked_trading.workflows.train.callbacks import Callback, Metrics

FLUSH_SECONDS = 30


class History(Callback):
    def __init__(self, folder: Path, steps: int = 0) -> None:
        """Go on from `steps`, forgetting what a killed run logged after its last checkpoint."""
        self._path = folder / "result.json"
        self.lines = [line for line in read_history(self._path) if line["steps"] <= steps]
        write_file(self._path, "".join(json.dumps(line) + "\n" for line in self.lines).encode())
        # Not a SummaryWriter: a full disk would end its thread, and the run would wait for that.
        self._events, self._flushed = EventsWriter(str(folder / "events")), time.monotonic()
        if steps:  # TensorBoard then forgets them too
            start = SessionLog(status=SessionLog.START)
            self._events.write_event(Event(step=steps + 1, session_log=start))

    def on_iteration(self, metrics: Metrics) -> None:
        self.lines.append(metrics)
        with self._path.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
        scalars = Summary(value=[{"tag": k, "simple_value": v} for k, v in metrics.items()])
        step = int(metrics["steps"])
        self._events.write_event(Event(wall_time=time.time(), step=step, summary=scalars))
        if time.monotonic() > self._flushed + FLUSH_SECONDS:
            self._events.flush()
            self._flushed = time.monotonic()

    def close(self) -> None:
        self._events.close()
