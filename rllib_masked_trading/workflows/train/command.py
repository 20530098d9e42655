"""Train an experiment into a run folder, and backtest its best policy on the test period."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_masked_trading.errors import NonFiniteError, UserError
from rllib_masked_trading.evaluation.report.output import (
    FILES,
    REPORT,
    SUMMARY,
    read_history,
)
from rllib_masked_trading.evaluation.report.record import read_record
from rllib_masked_trading.evaluation.report.result import Result
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import new_files, remove_folder
from rllib_masked_trading.plugin.distributed.capacity import require_resources
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.store import write_policy
from rllib_masked_trading.workflows.backtest import inside, origin_of, settings_of_run
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.storage import checkpoints, resuming
from rllib_masked_trading.workflows.storage.folders import (
    OutputFolder,
    default_out,
    is_empty,
    joined,
    output_folder,
)
from rllib_masked_trading.workflows.tasks.kinds import load_task
from rllib_masked_trading.workflows.train.algorithm import Training
from rllib_masked_trading.workflows.train.callbacks import Callback, Validation, checked_callbacks
from rllib_masked_trading.workflows.train.interruption import Guarded, deferred_signals
from rllib_masked_trading.workflows.train.loop import Loop
from rllib_masked_trading.workflows.train.progress import (
    progress_bar,
    show_notes,
    warn_of_unused_keys,
)
from rllib_masked_trading.workflows.train.warm_start import (
    PARENT,
    Parent,
    experiment_of,
    resumed_parent,
)

if TYPE_CHECKING:
    from rllib_masked_trading.workflows.train.history import History


@dataclass(frozen=True)
class Run(Result):
    path: Path | str
    policy: Policy = field(repr=False)
    """The one that was best on the validation period, or the last if there is no such period."""
    summary: dict[str, Any] | None = field(repr=False)
    """Of the test period's backtest, or of an env's test episodes; None if there is neither."""
    report: Path | str | None
    steps: int = 0
    """Those that were sampled: fewer than `run.steps` if a callback stopped the run."""
    notes: tuple[str, ...] = field(default=(), repr=False)
    """On the bars. With `progress`, they were printed at the start."""


def train(
    experiment: Experiment | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    progress: bool = False,
    callbacks: Iterable[Callback] = (),
    start_from: Policy | str | os.PathLike[str] | None = None,
) -> Run:
    """Train a policy, and test it.

    `out` is a folder or a URI. It defaults to a new folder in `runs/`, or with `resume` to the
    latest one.

    `start_from` is a run, a policy folder, a URI of either, or a `Policy`. The new run takes its
    weights and scaling, and its experiment too if none is given.
    """
    out = out or default_out(start_from if experiment is None else experiment, resume)
    callbacks = checked_callbacks(callbacks)
    parent = None if start_from is None else Parent.load(start_from)
    experiment = experiment_of(experiment, overrides, parent)
    with output_folder(out, resume=resume) as folder:
        latest = _checkpoint_to_resume(folder.path) if resume else None
        if header := checkpoints.read_header(latest) if latest else None:
            experiment = resuming.resumed_experiment(header, experiment)
        else:
            warn_of_unused_keys([experiment], "run")
        if resume:
            parent = resumed_parent(folder.path, header, parent)
        if parent:
            parent.check(experiment)
        task = load_task(experiment)
        if header:
            resuming.check_fingerprint(header, experiment, task.fingerprint, task.fingerprinted)
        if parent:
            task = parent.scaled(task)
            parent.warn_of_seen_test(task)
        task.check()
        experiment, bundles, notes = task.experiment, experiment.run.bundles(), task.notes
        show_notes(notes, progress)
        with ExitStack() as stack:
            with ThreadPoolExecutor(1) as meanwhile:  # the start of Ray mostly waits
                meanwhile.submit(import_module, "torch")  # an error comes again where it is needed
                stack.enter_context(ray_session(len(bundles)))
            bar = stack.enter_context(progress_bar(experiment.run.steps, progress))
            require_resources(bundles, "this run")
            if progress and len(bundles) > 1:
                print(f"Starting {len(bundles) - 1} remote worker(s)", flush=True)
            if progress and experiment.run.seeds > 1:
                print(f"An ensemble of {experiment.run.seeds}; steps are each member's", flush=True)
            with (
                closing(Training(task, parent)) as training,
                _history(folder.path, header["state"]["steps"] if header else 0, resume) as history,
            ):
                loop = Loop(training)
                if latest:
                    loop.restore(latest, folder.path / "policy", history.lines)
                elif parent:  # so that a resume needs nothing outside this folder
                    parent.save(folder.path / PARENT)
                experiment.save(folder.path / "experiment.yaml")
                _fit(loop, folder, [history, bar], callbacks)
                policy, steps = loop.policy(), training.steps
        del loop, training  # and with them the training market, before the test makes its own
        summary = record = None
        if tested := task.test(policy, folder.path):
            with new_files(folder.path / "test", SUMMARY, FILES) as test:
                summary = tested.write(test, history.lines, origin_of(out, experiment))
            record = read_record(folder.path)
    policy.location = joined(out, "policy")
    report = inside(out, f"test/{REPORT}") if summary else None
    return Run(inside(out), policy, summary, report, steps, notes, _record=record)


def _checkpoint_to_resume(folder: Path) -> Path | None:
    if found := checkpoints.list_checkpoints(folder):
        return found[-1]
    if not (is_empty(folder) or _was_killed(folder)):
        raise UserError(f"{folder} has no checkpoint to resume from; give another --out")
    remove_folder(folder / "policy")  # so it starts again
    return None


def _was_killed(folder: Path) -> bool:
    """Before its first checkpoint. Any other folder may hold a policy or a file that must stay."""
    if not (folder / "result.json").is_file() or (folder / "test").exists():
        return False
    steps = max((line["steps"] for line in read_history(folder / "result.json")), default=0)
    return not steps or steps < settings_of_run(folder).get("run.steps", 0)


@contextmanager
def _history(folder: Path, steps: int, resumed: bool) -> Iterator["History"]:
    """A new run that fails in its first iteration leaves the folder free for the next try."""
    from rllib_masked_trading.workflows.train.history import History  # it imports torch

    history = History(folder, steps)
    try:
        with closing(history):
            yield history
    except Exception:
        if not (resumed or history.lines or (folder / "policy").exists()):
            for pattern in ("experiment.yaml", "result.json", "events.out.tfevents.*"):
                for path in folder.glob(pattern):
                    path.unlink()
            remove_folder(folder / PARENT)
        raise


@dataclass
class _BestSaver(Callback):
    """So that a run in progress can be backtested or served."""

    folder: Path

    def on_validation(self, validation: Validation) -> None:
        validation.policy.location = self.folder  # a callback's backtest of it is a look
        if validation.is_best:
            write_policy(self.folder, validation.policy.manifest, validation.policy.tensors)


def _fit(loop: Loop, folder: OutputFolder, own: list[Callback], users: list[Callback]) -> None:
    """Run the loop from checkpoint to checkpoint. However it is stopped, it is saved first."""
    training, run, policy = loop.training, loop.training.experiment.run, folder.path / "policy"
    with deferred_signals() as interruption:
        guarded = [Guarded(callback, interruption) for callback in users]
        callbacks = [_BestSaver(policy), *own, *guarded, interruption]
        going = True
        while going and training.steps < run.steps and not interruption.cause:
            save_at = (training.steps // run.checkpoint_every + 1) * run.checkpoint_every
            try:
                going = loop.run(min(save_at, run.steps), callbacks)
            except NonFiniteError:  # the network is back at its last good weights
                loop.validate()
                loop.save_policy(policy)
                raise
            loop.save(checkpoints.checkpoint_folder(folder.path, training.steps), policy)
            checkpoints.prune(folder.path, run.keep_checkpoints)
            folder.sync()
    if not policy.exists():  # a finished run, resumed without it
        loop.save_policy(policy)
    if interruption.cause:
        print(f"Saved at step {training.steps:,}; continue with --resume.", file=sys.stderr)
        raise interruption.cause
