"""A run's metrics: result.json, with one line an iteration, and TensorBoard events beside it."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

from rllib_masked_trading.evaluation.report.output import read_history
from rllib_masked_trading.files import write_file


class History:
    def __init__(self, folder: Path, steps: int = 0) -> None:
        """Go on from `steps`, forgetting what a killed run logged after its last checkpoint."""
        self._path = folder / "result.json"
        self.lines = [line for line in read_history(self._path) if line["steps"] <= steps]
        write_file(self._path, "".join(json.dumps(line) + "\n" for line in self.lines).encode())
        self._earlier_seconds = self.lines[-1].get("time_total_s", 0) if self.lines else 0
        self._events = SummaryWriter(str(folder), purge_step=steps + 1 if steps else None)

    def add(self, metrics: dict[str, float]) -> None:
        if "time_total_s" in metrics:
            metrics = metrics | {"time_total_s": metrics["time_total_s"] + self._earlier_seconds}
        self.lines.append(metrics)
        with self._path.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
        for name, value in metrics.items():
            self._events.add_scalar(name, value, metrics["steps"])

    def close(self) -> None:
        self._events.close()
