"""`walk-forward`: train on each fold's earlier bars, and trade the test periods as one account."""

import json
import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from rllib_masked_trading.data.bars import iso_time
from rllib_masked_trading.data.dataset import Dataset, prepare
from rllib_masked_trading.data.dataset.planning import plan_features
from rllib_masked_trading.data.periods import decision_rows
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.folds import Fold, make_folds
from rllib_masked_trading.evaluation.backtest.run import Backtest, run_relay
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.report import output
from rllib_masked_trading.evaluation.report.about import Origin, ends_within
from rllib_masked_trading.evaluation.report.record import read_record
from rllib_masked_trading.evaluation.report.result import Result
from rllib_masked_trading.evaluation.statistics.summary import analyse, json_ready
from rllib_masked_trading.evaluation.tuning_dates import spans
from rllib_masked_trading.evaluation.wording import count, number, percent
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.plugin.distributed.capacity import require_resources
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.workflows.backtest import inside, origin_of
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.storage import resuming
from rllib_masked_trading.workflows.storage.folders import (
    OutputFolder,
    default_out,
    display,
    is_empty,
    output_folder,
)
from rllib_masked_trading.workflows.sweep.outcomes import Outcome, TrialStore
from rllib_masked_trading.workflows.sweep.trial import Job
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.progress import show_notes, warn_of_unused_keys
from rllib_masked_trading.workflows.train.warm_start import Parent

FORMAT_VERSION = 1
RECORD = "walk_forward.json"  # what it began with, so that a resumed one has the same folds
FREE = ("run.tuned_on",)  # a resume may change it, as it changes no fold


class Slot(NamedTuple):
    seed: int
    fold: int  # from 1


Outcomes = dict[Slot, Outcome]


@dataclass(frozen=True)
class WalkForwardResult(Result):
    path: Path | str
    summary: dict[str, Any] = field(repr=False)
    """The median seed's joined backtest, with the folds and seeds under `walk_forward`."""
    report: Path | str
    notes: tuple[str, ...] = field(default=(), repr=False)
    """On the bars. With `progress`, they were printed at the start."""


def walk_forward(
    experiment: Experiment | Mapping[str, Any] | str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    *,
    progress: bool = False,
    resume: bool = False,
) -> WalkForwardResult:
    """Train fold by fold, and backtest the joined test periods.

    The folds come from the experiment's `walk_forward` section. `out` is a folder or a URI.

    Its `policy` is trained as a fold's is, but up to the last bar, with `run.seed`.
    """
    out = out or default_out(experiment, resume)
    experiment = Experiment.load(experiment, overrides)
    experiment.require_market("walk-forward")
    with output_folder(out, resume=resume) as folder:
        earlier = None
        if not is_empty(folder.path):
            path, keys = folder.path / RECORD, ("data_fingerprint", "experiment")
            earlier = resuming.read_record(
                path, "walk-forward", display(out), FORMAT_VERSION, *keys
            )
            experiment = resuming.resumed_experiment(earlier, experiment, FREE)
        shared, folds = checked_folds(experiment)
        experiment, bars = shared.experiment, shared.dataset.bars
        if earlier:
            resuming.check_fingerprint(
                earlier, experiment, shared.fingerprint, shared.fingerprinted
            )
        else:
            warn_of_unused_keys([experiment], "walk-forward")
        show_notes(bars.notes, progress)
        if not (folder.path / output.SUMMARY).exists():
            if tuned := _tuned_on_the_folds(experiment, bars.time, folds):
                warnings.warn(f"this walk-forward cannot show an edge. {tuned}", stacklevel=2)
            try:
                outcomes = _train(experiment, shared, folds, folder, progress)
            except (KeyboardInterrupt, SystemExit):
                print("Finished folds are saved; continue with --resume.", file=sys.stderr)
                raise
            del outcomes[Slot(experiment.run.seed, len(folds))]
            latest = {
                name: list(map(iso_time, folds[-1][name])) for name in ("train", "validation")
            }
            about = {
                "warm_start": experiment.walk_forward.warm_start,
                "latest": {"seed": experiment.run.seed, **latest},
            }
            origin = origin_of(out, experiment)
            _conclude(shared.dataset, folds[:-1], outcomes, folder.path, origin, about, tuned)
        summary = json.loads((folder.path / output.SUMMARY).read_bytes())
        record, report = read_record(folder.path), inside(out, output.REPORT)
    return WalkForwardResult(inside(out), summary, report, bars.notes, _record=record)


def checked_folds(experiment: Experiment) -> tuple[MarketTask, list[Fold]]:
    """The first fold's task, and the folds, of which the last ends with the latest bar."""
    bars = read_bars(experiment.data)
    experiment = experiment.suited_to(bars)
    data, settings = experiment.data, experiment.walk_forward
    gap = experiment.algorithm.label_horizon if settings.gap is None else settings.gap
    folds = make_folds(bars, settings, gap, plan_features(data, bars).lookback, latest=True)
    task = MarketTask(experiment, prepare(data, bars, periods=folds[0]))
    replace(task).check()  # a copy, so that no market is built into what each actor is sent
    return task, folds


def _tuned_on_the_folds(
    experiment: Experiment, times: np.ndarray, folds: Sequence[Fold]
) -> str | None:
    """If its settings were chosen on any bar of the test periods, that and its cure in words."""
    first, end = int(times.min()), folds[-1]["test"][1]
    tested, dates = times[times >= folds[0]["test"][0]], spans(experiment.run.tuned_on)
    if not (ends := [stop for start, stop in dates if ((tested >= start) & (tested < stop)).any()]):
        return None
    later = math.floor(1e4 * (end - max(ends)) / (end - first)) / 1e4
    cure = f"set walk_forward.test={later:g}" if later > 0 else "add later ones"
    return (
        f"A sweep chose these settings on bars up to {iso_time(max(ends))[:10]}. To test only on "
        f"the bars after that, {cure}."
    )


def _train(
    experiment: Experiment,
    shared: MarketTask,
    folds: Sequence[Fold],
    folder: OutputFolder,
    progress: bool,
) -> Outcomes:
    """Those that the folder lacks. The last of `folds` is the latest, and has one seed."""
    seeds = experiment.run.repeated_seeds(experiment.walk_forward.seeds)
    trial_store = TrialStore(folder.path / "folds")
    slots = [Slot(seed, fold) for seed in seeds for fold in range(1, len(folds))]
    slots.append(latest := Slot(seeds[0], len(folds)))
    outcomes: Outcomes = {}

    def name(slot: Slot) -> str:
        return f"{'the latest bars' if slot == latest else f'fold {slot.fold}'}, seed {slot.seed}"

    def keep(outcome: Outcome) -> None:
        slot = slots[outcome.trial]
        outcomes[slot] = outcome
        if outcome.policy and not outcome.error:
            place = "policy" if slot == latest else f"policies/fold-{slot.fold}-seed-{slot.seed}"
            store.write_policy(folder.path / place, *outcome.policy)

    def receive(outcome: Outcome) -> None:
        keep(outcome)
        trial_store.write(outcome)
        folder.sync()
        if progress:
            result = outcome.error or f"validation {experiment.run.metric} {number(outcome.score)}"
            which = name(slots[outcome.trial]).capitalize()
            print(f"[{len(outcomes)}/{len(slots)}] {which}: {result}", flush=True)

    allowed = set(experiment.imports.values())  # a stored file must not choose what code runs
    for outcome in trial_store.read():
        policy = outcome.policy if outcome.status == "completed" else None
        if policy and allowed.issuperset(policy.manifest.imports.values()):
            keep(replace(outcome, policy=policy.named_by(experiment)))
    if not (left := [slot for slot in slots if slot not in outcomes]):
        return outcomes
    warm = experiment.walk_forward.warm_start
    # A warm fold waits for the one before it.
    waves = [[s for s in left if s.fold == k + 1] for k in range(len(folds))] if warm else [left]
    with ray_session(Job(experiment).cpus):
        from rllib_masked_trading.workflows.sweep.trainable import run_trials

        require_resources(experiment.run.bundles(), "one fold")
        stored = experiment.model_dump(mode="json")
        record = {"data_fingerprint": shared.fingerprint, "experiment": stored}
        resuming.write_record(folder.path / RECORD, FORMAT_VERSION, record)
        experiment.save(folder.path / "experiment.yaml")
        if progress:
            sizes = f"{count(len(folds) - 1, 'fold')} × {count(len(seeds), 'seed')}"
            print(f"Training {sizes}, and a policy for the latest bars", flush=True)
        for wave in filter(None, waves):
            earlier = [outcomes.get(Slot(seed, fold - 1)) if warm else None for seed, fold in wave]
            parents = {
                slot.seed: Parent(*before.policy)
                for slot, before in zip(wave, earlier, strict=True)
                if before and before.policy
            }
            configs = [{"trial": slots.index(slot), **slot._asdict()} for slot in wave]
            run_trials(partial(_job, experiment, folds, parents), shared, configs, receive)
            # Leaving out a seed that failed would flatter the rest.
            for slot in wave:
                if error := outcomes[slot].error:
                    raise UserError(f"{name(slot)} failed: {error}")
    return outcomes


def _job(
    experiment: Experiment,
    folds: Sequence[Fold],
    parents: Mapping[int, Parent],
    config: Mapping[str, Any],
) -> Job:
    seeded = experiment.with_overrides({"run.seed": config["seed"]})
    return Job(seeded, periods=folds[config["fold"] - 1], parent=parents.get(config["seed"]))


def _conclude(
    shared: Dataset,
    folds: Sequence[Fold],
    outcomes: Outcomes,
    folder: Path,
    origin: Origin,
    about: dict[str, Any],
    tuned: str | None,
) -> None:
    span = (folds[0]["test"][0], folds[-1]["test"][1])
    periods = decision_rows(shared.bars, span, shared.spec.lookback)

    def joined(seed: int) -> Backtest:
        stored = [outcomes[Slot(seed, fold + 1)].policy for fold in range(len(folds))]
        return run_relay([Policy(*parts) for parts in stored if parts], shared.bars, periods)

    curves, seeds = {}, []
    for seed in sorted({slot.seed for slot in outcomes}):  # one at a time, as a log is large
        result = joined(seed)
        curves[seed], trades = result.curve, result.trades_frame()["filled"].sum()
        seeds.append({"seed": seed, **result.curve.figures(), "trades": trades})
    median = sorted(curves, key=lambda seed: curves[seed].total_return)[(len(curves) - 1) // 2]
    result = joined(median)
    analysis = analyse(replace(result, held_out=result.held_out and not tuned), look=1)

    by_fold = {seed: _fold_returns(curve, folds) for seed, curve in curves.items()}
    held = _fold_returns(analysis.baselines["buy_and_hold"], folds)
    rows = [
        {
            "fold": i + 1,
            **{name: [iso_time(time) for time in times] for name, times in fold.items()},
            "bars": {name: ends_within(shared.bars.time, times) for name, times in fold.items()},
            "total_return": by_fold[median][i],
            "seed_returns": [returns[i] for returns in by_fold.values()],
            "buy_and_hold": held[i],
        }
        for i, fold in enumerate(folds)
    ]
    summary = analysis.summary | {
        "walk_forward": json_ready({"median_seed": median, "seeds": seeds, "folds": rows, **about})
    }
    if tuned:
        summary["reason"] += f" {tuned}"
    if len(curves) > 1:
        totals = [curve.total_return for curve in curves.values()]
        summary["reason"] += (
            f" This is the median of {len(curves)} seeds, which ran from {percent(min(totals))} "
            f"to {percent(max(totals))}."
        )

    times = pd.DatetimeIndex(curves[median].time.astype("M8[us]"), tz="UTC")
    equity = {"timestamp": times} | {f"seed_{seed}": c.equity for seed, c in curves.items()}
    output.write_parquet(folder / "equity.parquet", pa.table(equity))
    output.write_tables(analysis, folder)
    order = sorted(outcomes, key=lambda key: key != Slot(median, len(folds)))
    output.write_report(
        replace(analysis, summary=summary),
        folder,
        histories=[outcomes[key].history for key in order],
        seeds=[curve for seed, curve in curves.items() if seed != median],
        origin=origin,
    )


def _fold_returns(curve: Curve, folds: Sequence[Fold]) -> list[float]:
    """From each fold's first decision to the next fold's. They compound to the whole."""
    starts = np.searchsorted(curve.time, [fold["test"][0] for fold in folds])
    return [float(np.prod(1 + part) - 1) for part in np.split(curve.returns, starts[1:])]
