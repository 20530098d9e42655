"""`tune`: run a sweep, test its winner once, and say whether the winner means anything."""

import io
import itertools
import json
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.report import backtest_history, output
from rllib_masked_trading.evaluation.report.record import read_record
from rllib_masked_trading.evaluation.report.result import Result
from rllib_masked_trading.evaluation.statistics import selection
from rllib_masked_trading.evaluation.wording import count, number, setting
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import new_folder, remove_folder, write_file
from rllib_masked_trading.plugin.distributed.capacity import require_resources
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.store import write_policy
from rllib_masked_trading.settings import Flat
from rllib_masked_trading.workflows.backtest import inside, origin_of
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.storage.checkpoints import checkpoint_folder
from rllib_masked_trading.workflows.storage.folders import (
    OutputFolder,
    default_out,
    display,
    is_empty,
    is_remote,
    output_folder,
)
from rllib_masked_trading.workflows.storage.resuming import check_fingerprint
from rllib_masked_trading.workflows.sweep import resuming
from rllib_masked_trading.workflows.sweep.outcomes import Outcome, TrialStore, ranked
from rllib_masked_trading.workflows.sweep.settings import Sweep
from rllib_masked_trading.workflows.sweep.trial import CHECKPOINT, Job
from rllib_masked_trading.workflows.tasks.kinds import kind_of
from rllib_masked_trading.workflows.tasks.protocol import Search, Task
from rllib_masked_trading.workflows.train.algorithm import manifest_of
from rllib_masked_trading.workflows.train.command import train
from rllib_masked_trading.workflows.train.history import History
from rllib_masked_trading.workflows.train.progress import show_notes, warn_of_unused_keys

REFIT = "refit"
_COSTS = (
    r"account\.(by_symbol\..+\.)?"
    r"(fee|slippage|borrow|\w+_tax|spread|impact|funding|interest|delist_loss)"
)


@dataclass(frozen=True)
class SweepResult(Result):
    path: Path | str
    summary: dict[str, Any] = field(repr=False)
    """The winner's backtest on the test period, with `luck` and the figures under `sweep`."""
    trials: pd.DataFrame = field(repr=False)
    """trials.parquet."""
    report: Path | str
    notes: tuple[str, ...] = field(default=(), repr=False)
    """On the bars. With `progress`, they were printed at the start."""
    refit: Path | str | None = None
    """The run of the winner's settings on all the bars, if that was asked for."""


def tune(
    sweep: Sweep | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    progress: bool = False,
    refit: bool = False,
) -> SweepResult:
    """Search settings with Ray Tune, and test the winner.

    `overrides` are keys of the sweep file or of its experiment. `out` is a folder or a URI.

    `refit` then trains the winner's settings anew on all the bars. With `resume`, it does so for
    a sweep that has finished.
    """
    out = out or default_out(sweep, resume)
    if not isinstance(sweep, Sweep):
        sweep = Sweep.load(Path(sweep), overrides)
    elif overrides:
        raise UserError("give overrides to Sweep.load, or give tune the path of the sweep")
    if refit:
        sweep.experiment.require_market("--refit")
    with output_folder(out, resume=resume) as folder:
        earlier = None
        if not is_empty(folder.path):
            sweep, earlier = resuming.resumed_sweep(folder.path, sweep, display(out))
        else:
            warn_of_unused_keys(sweep.examples(), "sweep")
        extremes = [*sweep.extremes(), *sweep.largest()]
        jobs = [Job(each, sweep.settings.seeds) for each in extremes]
        shared = kind_of(sweep.experiment).load_for_sweep(sweep.experiment, extremes)
        if sweep.experiment.book:  # some of whose defaults follow from its bars
            sweep = replace(sweep, experiment=shared.experiment)
        if earlier:
            check_fingerprint(earlier, sweep.experiment, shared.fingerprint, shared.fingerprinted)
        show_notes(shared.notes, progress)
        if not (folder.path / output.SUMMARY).exists():  # else the test period has had its look
            try:
                outcomes = _search(sweep, jobs, shared, folder, progress)
            except (KeyboardInterrupt, SystemExit):
                print("Finished trials are saved; continue with --resume.", file=sys.stderr)
                raise
            _conclude(sweep, shared, ranked(outcomes), folder.path, out)
        summary = json.loads((folder.path / output.SUMMARY).read_bytes())
        trials = pd.read_parquet(folder.path / "trials.parquet")
        record, report = read_record(folder.path), inside(out, output.REPORT)
        if refit:
            folder.sync()
            keys = {"run.seed": int(trials["seed"][0]), **shared.seen_by_a_sweep()}
            _refit(sweep, summary["sweep"], keys, folder.path, progress)
    notes, refitted = shared.notes, inside(out, REFIT) if refit else None
    return SweepResult(inside(out), summary, trials, report, notes, refitted, _record=record)


def _refit(sweep: Sweep, figures: dict[str, Any], keys: Flat, folder: Path, progress: bool) -> None:
    """No bar is left to choose a checkpoint on, so its policy is the last."""
    keys = keys | {"data.split": {"validation": 0, "test": 0}}
    if progress:
        print(f"Refitting trial {figures['best_trial']} on all the bars", flush=True)
    winner = sweep.experiment_with(figures["best_settings"])
    train(winner, folder / REFIT, overrides=keys, resume=True, progress=progress)


def _search(
    sweep: Sweep, jobs: list[Job], shared: Task, folder: OutputFolder, progress: bool
) -> list[Outcome]:
    settings, stored = sweep.settings, TrialStore(folder.path / "trials")
    earlier = stored.read()
    finished = {o.trial: o for o in earlier if o.status in ("completed", "stopped")}
    paused = [replace(o, state=stored.state(o.trial)) for o in earlier if o.status == "running"]
    paused = [outcome for outcome in paused if outcome.state]
    numbers = [n for n in range(settings.trials) if n not in finished]

    def receive(outcome: Outcome) -> None:
        stored.write(outcome)
        if outcome.status != "running":
            finished[outcome.trial] = replace(outcome, state=None)
            for beaten in ranked(list(finished.values()))[1:]:
                stored.drop_state(beaten.trial)
            if progress:
                print(
                    f"[{len(finished)}/{settings.trials}] {_describe(sweep, outcome)}", flush=True
                )
        folder.sync()

    def job_of(config: Mapping[str, Any]) -> Job:
        return Job(sweep.experiment_at(config), settings.seeds)

    if not numbers:
        return list(finished.values())
    with ray_session(max(job.cpus for job in jobs)):
        from rllib_masked_trading.workflows.sweep import searcher, trainable

        for bundles in {str(job.bundles()): job.bundles() for job in jobs}.values():
            require_resources(bundles, "one trial")
        sweep.save(folder.path)
        if not (folder.path / resuming.RECORD).exists():
            resuming.record_sweep(folder.path, sweep, shared.fingerprint)
        if progress:
            print(f"Running {count(len(numbers), 'trial')} of {settings.trials}", flush=True)
        configs: list[trainable.Config] | searcher.Searcher
        if settings.scheduler == "pbt":
            points = {outcome.trial: outcome.point for outcome in paused}
            configs = [{"trial": n, **points.get(n, sweep.random_point(n))} for n in numbers]
        else:
            configs = searcher.Searcher(sweep, numbers, finished, min(job.cpus for job in jobs))
        scheduler = searcher.make_scheduler(sweep, finished.values())
        trainable.run_trials(
            job_of, shared, configs, receive, scheduler=scheduler, paused=paused, keep_state=True
        )
    return list(finished.values())


def _describe(sweep: Sweep, outcome: Outcome) -> str:
    values = ", ".join(f"{k}={setting(v)}" for k, v in sweep.shown(outcome.point).items())
    metric = sweep.experiment.run.metric
    score = outcome.score and outcome.score * (-1 if metric.startswith("min:") else 1)
    result = outcome.error or f"validation {metric} {number(score)}"
    return f"Trial {outcome.trial} {outcome.status}: {result} ({values})"


def _conclude(
    sweep: Sweep, shared: Task, outcomes: list[Outcome], folder: Path, out: str | Path
) -> None:
    """`outcomes` are ranked."""
    winner, scored = outcomes[0], [o for o in outcomes if o.score is not None]
    output.write_parquet(folder / "trials.parquet", _trials_table(sweep, outcomes))
    if not scored:
        raise UserError(f"every trial failed. {_describe(sweep, winner)}")
    series = {str(o.trial): o.returns for o in outcomes if o.returns is not None}
    returns = pd.concat(series, axis=1, sort=True).fillna(0)
    output.write_parquet(folder / "validation_returns.parquet", pa.Table.from_pandas(returns))

    choices = [key for key, dimension in sweep.settings.space.items() if dimension.choice]
    tries, blocks = sum(o.tries for o in outcomes), {str(o.trial): o.blocks for o in outcomes}
    figures = {
        "trials": len(outcomes),
        "failed": len(outcomes) - len(scored),
        "metric": sweep.experiment.run.metric,
        "best_trial": winner.trial,
        "best_score": winner.score,
        "best_settings": sweep.shown(winner.point),
        "importance": selection.importance(
            [o.point for o in scored], [o.merit or 0 for o in scored], choices
        ),
    }
    trials = [vars(o) | {"score": o.score, "settings": sweep.shown(o.point)} for o in outcomes]
    keys = {"run.seed": winner.seed, **shared.seen_by_a_sweep()}
    experiment = sweep.experiment_at(winner.point).with_overrides(keys)
    origin = origin_of(out, experiment)._replace(
        winner=str(Path("" if is_remote(out) else inside(out), "best", "experiment.yaml")),
        scheduler=sweep.settings.scheduler,
    )
    task = shared.for_trial(experiment)
    assert winner.policy
    stored = winner.policy.named_by(experiment)
    policy = Policy(manifest_of(stored.manifest.network, task), stored.tensors)
    with _best_folder(experiment, policy, winner, folder) as best:
        # This is the one place where a sweep meets the test period, or an env's test episodes.
        tested = task.test(policy, best, _cheap_costs(sweep, experiment))
        assert tested
        tested.write(best / "test", winner.history, origin)
    histories, warnings = [o.history for o in outcomes], []
    if failed := [o for o in outcomes if o.score is None]:
        warnings.append(f"{count(len(failed), 'trial')} failed. {_describe(sweep, failed[0])}")
    search = Search(figures, trials, histories, returns, tries, blocks, warnings)
    tested.write_sweep(folder, search, origin)


def _cheap_costs(sweep: Sweep, winner: Experiment) -> str | None:
    """A search of costs finds the lowest, which says nothing of those that are paid."""
    drawn, own = winner.flat(), sweep.experiment.flat()
    costs = (key for key in sweep.settings.space if re.match(_COSTS, key))
    if not (changed := [key for key in costs if key not in own or drawn[key] != own[key]]):
        return None
    return (
        f"But the sweep searched {' and '.join(changed)}, so the winner may only have won by "
        "having low costs. Backtest it with --set and the costs that you really pay."
    )


def _trials_table(sweep: Sweep, outcomes: list[Outcome]) -> pa.Table:
    names = ("trial", "status", "score", "seed_scores", "seed", "steps", "seconds", "error")
    columns = {name: [getattr(outcome, name) for outcome in outcomes] for name in names}
    for key in sweep.settings.space:
        values = [sweep.shown(outcome.point)[key] for outcome in outcomes]
        try:
            columns[key] = pa.array(values)
        except pa.ArrowException:  # choices of mixed types
            columns[key] = [json.dumps(value, default=str) for value in values]
    return pa.table(columns)


@contextmanager
def _best_folder(
    experiment: Experiment, policy: Policy, winner: Outcome, folder: Path
) -> Iterator[Path]:
    """Lay the winner out as a run. The caller adds its test."""
    with new_folder(folder / "best") as best:
        for earlier in (
            folder / backtest_history.FOLDER,
            folder / "best" / backtest_history.FOLDER,
        ):
            if earlier.is_dir():  # trials were backtested, or the sweep was killed at its end
                shutil.copytree(earlier, best / backtest_history.FOLDER, dirs_exist_ok=True)
        experiment.save(best / "experiment.yaml")
        write_policy(best / "policy", policy.manifest, policy.tensors)
        with closing(History(best)) as history:
            for line, _ in itertools.groupby(winner.history):  # a sample may span validations
                history.on_iteration(line)
        if state := TrialStore(folder / "trials").state(winner.trial):
            checkpoint = checkpoint_folder(best, winner.steps)
            for file in zipfile.Path(io.BytesIO(state), f"{winner.seed}/{CHECKPOINT}/").iterdir():
                write_file(checkpoint / file.name, file.read_bytes())
        yield best
        remove_folder(folder / "best")
