"""What a trial sends back, and the folder in which a sweep keeps it. No pickles, and no Ray."""

import json
import shutil
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd
import pyarrow as pa

from rllib_masked_trading.errors import UnreadableError, UserError
from rllib_masked_trading.evaluation.report.output import write_parquet
from rllib_masked_trading.evaluation.statistics.overfitting import BlockSums
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import entries, read_file, write_file
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.workflows.train.callbacks import Metrics

FORMAT_VERSION = 2  # version 1 lacks `blocks` and `merits`
RECORD, RETURNS, STATE = "trial.json", "validation_returns.parquet", "state.zip"
_FILES = ("returns", "policy", "state")


class StoredPolicy(NamedTuple):
    """A policy as data, which imports nothing that its manifest names."""

    manifest: Manifest
    tensors: store.Tensors

    def named_by(self, experiment: Experiment) -> "StoredPolicy":
        """With the experiment's network, since a stored file must not choose what code runs, and
        a class that was given may have no import path."""
        network = self.manifest.network.model_copy(update={"name": experiment.algorithm.network})
        return self._replace(manifest=self.manifest.model_copy(update={"network": network}))


@dataclass
class Outcome:
    """A trial so far. With several seeds, what is not a list is that of the median one."""

    trial: int
    point: dict[str, float]
    status: Literal["running", "completed", "stopped", "failed"] = "running"
    error: str | None = None
    scores: list[float] = field(default_factory=list)  # the best so far, at each validation
    merits: list[float] = field(default_factory=list)  # of those scores, by which trials rank
    seed_scores: list[float] = field(default_factory=list)
    seed: int | None = None
    steps: int = 0
    tries: int = 0  # checkpoints that were scored on validation
    seconds: float = 0.0  # spent building, training and validating
    history: list[Metrics] = field(default_factory=list)  # a line for each validation
    blocks: list[list[BlockSums]] = field(default_factory=list)  # by seed, then by try
    returns: pd.Series | None = None  # of the best policy on validation, by time
    policy: StoredPolicy | None = None
    state: bytes | None = None  # an archive from which training can go on

    @property
    def score(self) -> float | None:
        return self.scores[-1] if self.scores and self.status != "failed" else None

    @property
    def merit(self) -> float | None:
        return None if self.score is None else (self.merits or self.scores)[-1]


def ranked(outcomes: list[Outcome]) -> list[Outcome]:
    """Best first, and failed ones last."""
    return sorted(outcomes, key=lambda o: (o.score is None, -(o.merit or 0), o.trial))


class TrialStore:
    """A folder for each trial. Its record is written last, so a kill never leaves half a trial."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, outcome: Outcome) -> None:
        folder = self._place(outcome.trial)
        (folder / RECORD).unlink(missing_ok=True)
        if outcome.policy and outcome.returns is not None:
            shutil.rmtree(folder / "policy", ignore_errors=True)
            store.write_policy(folder / "policy", *outcome.policy)
            write_parquet(folder / RETURNS, pa.Table.from_pandas(outcome.returns.to_frame()))
        if outcome.state:
            write_file(folder / STATE, outcome.state)
        record = {f.name: getattr(outcome, f.name) for f in fields(outcome) if f.name not in _FILES}
        write_file(
            folder / RECORD, json.dumps({"format_version": FORMAT_VERSION} | record).encode()
        )

    def read(self) -> list[Outcome]:
        """Without their states. A trial whose upload was cut short is left out."""
        outcomes = []
        for path in (folder / RECORD for folder in entries(self._folder)):
            try:
                record = json.loads(read_file(path))
                if record.pop("format_version") not in (1, FORMAT_VERSION):
                    raise ValueError("it was written by a newer release")
                outcome = Outcome(**record)
                if outcome.scores:
                    read_file(path.parent / "policy" / store.MANIFEST)
                    outcome.policy = StoredPolicy(*store.read_policy(path.parent / "policy"))
                    returns = pa.BufferReader(read_file(path.parent / RETURNS))
                    outcome.returns = pd.read_parquet(returns)["return"]
            except (FileNotFoundError, NotADirectoryError):
                continue
            except UnreadableError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise UserError(
                    f"cannot read {path.parent} ({error}); remove it to run that trial again"
                ) from None
            outcomes.append(outcome)
        return outcomes

    def state(self, trial: int) -> bytes | None:
        path = self._place(trial) / STATE
        return read_file(path) if path.is_file() else None

    def drop_state(self, trial: int) -> None:
        (self._place(trial) / STATE).unlink(missing_ok=True)

    def _place(self, trial: int) -> Path:
        return self._folder / f"{trial:04}"
