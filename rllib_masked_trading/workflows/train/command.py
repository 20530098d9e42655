"""Train an experiment into a run folder, and backtest its best policy on the test period."""

import itertools
import math
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rllib_masked_trading.data.dataset import Dataset, prepare
from rllib_masked_trading.errors import NonFiniteError, UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.report.output import REPORT, write_backtest
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import remove_folder
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.store import read_policy
from rllib_masked_trading.workflows.backtest import inside
from rllib_masked_trading.workflows.cluster import ray_session, require_resources
from rllib_masked_trading.workflows.storage import checkpoints
from rllib_masked_trading.workflows.storage.folders import OutputFolder, output_folder
from rllib_masked_trading.workflows.train.algorithm import Training, training_market
from rllib_masked_trading.workflows.train.history import History
from rllib_masked_trading.workflows.train.progress import Report, progress_bar


@dataclass(frozen=True)
class Run:
    path: Path | str
    policy: Policy = field(repr=False)
    """The one that was best on the validation period, or the last if there is no such period."""
    summary: dict[str, Any] | None = field(repr=False)
    """Of the backtest on the test period; None if there is no such period."""
    report: Path | str | None


def train(
    experiment: Experiment | Mapping[str, Any] | str | os.PathLike[str],
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Run:
    """`out` is a folder or a URI. By default it is new under `runs/`; to resume, the latest."""
    out = out or default_out(experiment, resume)
    experiment = Experiment.load(experiment, overrides)
    dataset = prepare(experiment.data)
    market = training_market(experiment, dataset)
    for note in dataset.bars.notes if progress else ():
        print(note, file=sys.stderr)
    bundles = experiment.run.bundles()
    with output_folder(out, resume=resume) as folder:
        latest = _checkpoint_to_resume(folder.path, experiment, dataset) if resume else None
        with ray_session(len(bundles)), progress_bar(experiment.run.steps, progress) as report:
            require_resources(bundles, "this run")
            if progress and len(bundles) > 1:
                print(f"Starting {len(bundles) - 1} remote worker(s)", flush=True)
            with closing(Training(experiment, dataset, market)) as training:
                if latest:
                    training.restore(latest)
                experiment.save(folder.path / "experiment.yaml")
                with _history(folder.path, training.steps, resume) as history:
                    _fit(training, folder, history, report)
        policy = _stored_policy(folder.path / "policy", training)
        if not _has(dataset, "test"):
            return Run(inside(out), policy, None, None)
        result = run_policy(policy, dataset, "test")
        summary = write_backtest(result, folder.path / "test", history=history.lines)
    return Run(inside(out), policy, summary, inside(out, f"test/{REPORT}"))


def default_out(source: Any, resume: bool = False) -> Path:
    """`runs/NAME`, then `runs/NAME-2` and so on."""
    stem = Path(source).stem if isinstance(source, str | os.PathLike) else "experiment"
    name = re.sub(r"[^\w.-]", "_", stem)
    folders = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    used = list(itertools.takewhile(lambda path: path.is_dir() and any(path.iterdir()), folders))
    if resume and not used:
        raise UserError(f"there is no run in runs/{name} to resume; name its folder with --out")
    return used[-1] if resume else Path("runs", f"{name}-{len(used) + 1}" if used else name)


def _checkpoint_to_resume(folder: Path, experiment: Experiment, dataset: Dataset) -> Path | None:
    if found := checkpoints.list_checkpoints(folder):
        header = checkpoints.read_header(found[-1])
        checkpoints.check_resumable(header, experiment, dataset.fingerprint)
        return found[-1]
    if (folder / "test").exists() or (
        any(not path.name.startswith(".") for path in folder.iterdir())
        and not (folder / "experiment.yaml").exists()
    ):
        raise UserError(f"{folder} has no checkpoint to resume from; give another --out")
    remove_folder(folder / "policy")  # killed before its first checkpoint, so it starts again
    return None


@contextmanager
def _history(folder: Path, steps: int, resumed: bool) -> Iterator[History]:
    """A new run that fails in its first iteration leaves the folder free for the next try."""
    history = History(folder, steps)
    try:
        with closing(history):
            yield history
    except Exception:
        if not (resumed or history.lines or (folder / "policy").exists()):
            for pattern in ("experiment.yaml", "result.json", "events.out.tfevents.*"):
                for path in folder.glob(pattern):
                    path.unlink()
        raise


def _has(dataset: Dataset, period: str) -> bool:
    return dataset.periods[period].max() >= 0


def _stored_policy(folder: Path, training: Training) -> Policy:
    """With the experiment's own manifest: a stored one could name other code to import."""
    return Policy(training.manifest, read_policy(folder)[1])


class _BestPolicy:
    """Keeps the folder holding the policy that has scored highest on validation."""

    def __init__(self, folder: Path, training: Training, history: History) -> None:
        self._folder, self._training = folder, training
        self._best = -math.inf
        # One saved on Ctrl-C before any validation is no rival: an unbroken run never had it.
        if folder.exists() and any("validation_score" in line for line in history.lines):
            self._best = self._score(_stored_policy(folder, training))

    def offer(self) -> dict[str, float]:
        """Try the present weights. Returns what there is to log."""
        policy = self._training.policy()
        if not _has(self._training.dataset, "validation"):
            policy.save(self._folder)
            return {}
        score = self._score(policy)
        if score > self._best:
            self._best = score
            policy.save(self._folder)
        return {"validation_score": score}

    def _score(self, policy: Policy) -> float:
        result = run_policy(policy, self._training.dataset, "validation")
        return result.score(self._training.experiment.run.metric)


def _fit(training: Training, folder: OutputFolder, history: History, report: Report) -> None:
    """Validations and checkpoints fall at fixed steps, so a resumed run meets the same ones."""
    run, best = training.experiment.run, _BestPolicy(folder.path / "policy", training, history)
    between_validations = -(-run.steps // run.validations)
    with _deferred_signals() as received:
        while training.steps < run.steps and not received:
            validate_at = min(_next_multiple(training.steps, between_validations), run.steps)
            save_at = min(_next_multiple(training.steps, run.checkpoint_every), run.steps)
            try:
                metrics = training.iterate(min(validate_at, save_at))
            except NonFiniteError:
                best.offer()
                raise
            if training.steps >= validate_at:
                metrics |= best.offer()
            history.add(metrics)
            report(metrics)
            if training.steps >= save_at:
                checkpoints.add_checkpoint(folder.path, training, run.keep_checkpoints)
                folder.sync()
        checkpoints.add_checkpoint(folder.path, training, run.keep_checkpoints)
    if not (folder.path / "policy").exists():
        best.offer()
    if received:
        print(f"Saved at step {training.steps:,}; go on with --resume.", file=sys.stderr)
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])


def _next_multiple(steps: int, period: int) -> int:
    return (steps // period + 1) * period


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, to act on between iterations. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
