"""A run's metrics: result.json, with one line an iteration, and TensorBoard events beside it."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

from rllib_masked_trading.evaluation.report.output import read_history
from rllib_masked_trading.files import write_file
from rllib_masked_trading.workflows.train.callbacks import Callback, Metrics


class History(Callback):
    def __init__(self, folder: Path, steps: int = 0) -> None:
        """Go on from `steps`, forgetting what a killed run logged after its last checkpoint."""
        self._path = folder / "result.json"
        self.lines = [line for line in read_history(self._path) if line["steps"] <= steps]
        write_file(self._path, "".join(json.dumps(line) + "\n" for line in self.lines).encode())
        self._events = SummaryWriter(str(folder), purge_step=steps + 1 if steps else None)

    def on_iteration(self, metrics: Metrics) -> None:
        self.lines.append(metrics)
        with self._path.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
        for name, value in metrics.items():
            self._events.add_scalar(name, value, metrics["steps"])

    def close(self) -> None:
        self._events.close()
