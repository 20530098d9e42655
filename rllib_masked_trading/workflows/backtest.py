"""`backtest`: a saved policy or a file of targets, on any bars. It needs no Ray."""

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import Bars, bar_interval, duration, iso_time
from rllib_masked_trading.data.dataset import fingerprint, prepare, split_times
from rllib_masked_trading.data.periods import PERIODS
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.reading.targets import Targets, read_targets
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.run import Backtest, data_of, run_policy, run_targets
from rllib_masked_trading.evaluation.report import output
from rllib_masked_trading.evaluation.report.about import Origin, describe
from rllib_masked_trading.evaluation.report.record import Record
from rllib_masked_trading.evaluation.report.result import Result
from rllib_masked_trading.evaluation.statistics.summary import Analysis, analyse
from rllib_masked_trading.evaluation.wording import History, Summary
from rllib_masked_trading.market.rates import check_symbols
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.settings.values import MAX_LEVERAGE
from rllib_masked_trading.market.sizing import with_bars_per_year
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.manifest import DataSpec
from rllib_masked_trading.policy.saved.store import find_policy
from rllib_masked_trading.settings import Flat, read_yaml
from rllib_masked_trading.workflows.policy_settings import settings_of
from rllib_masked_trading.workflows.storage.backtest_count import count_look
from rllib_masked_trading.workflows.storage.folders import (
    display,
    is_remote,
    joined,
    local_copy,
    local_path,
)
from rllib_masked_trading.workflows.storage.results import result_folder

if TYPE_CHECKING:
    from rllib_masked_trading.experiment import Experiment

SPLITS = (*PERIODS, "all")
UNCOUNTED = (
    "But this evaluation on the test period could not be counted, as the run of {} cannot be "
    "written to, and repeated evaluations find an edge by chance. Backtest a writable copy."
)


@dataclass(frozen=True)
class BacktestResult(Result):
    summary: Summary = field(repr=False)
    """summary.json."""
    report: Path | str | None
    """Where report.html is: a path, a URI, or None without `out`."""
    _analysis: Analysis = field(repr=False)

    @cached_property
    def steps(self) -> pd.DataFrame:
        """steps.parquet."""
        return self._analysis.backtest.steps_frame()

    @property
    def trades(self) -> pd.DataFrame:
        """trades.parquet."""
        return self._analysis.trades


def backtest(
    source: "str | os.PathLike[str] | Policy | Experiment",
    *,
    data: str | os.PathLike[str] | pd.DataFrame | None = None,
    split: str | None = None,
    targets: Targets | None = None,
    overrides: Mapping[str, object] | None = None,
    out: str | Path | None = None,
    allow_imports: bool = False,
    overwrite: bool = False,
) -> BacktestResult:
    """Backtest a policy (a run, a policy folder or a `Policy`), or an experiment's `targets`.

    `split` names dates of the policy's own split. It defaults to `test` on the policy's own bars
    and to `all` on other `data`, and for `targets`, which take the experiment's split. `overrides`
    may change costs, rules and how the data is read.

    `targets` is a file, or a DataFrame with its columns; a Series by time, or by time and symbol;
    or a DataFrame by time with a column for each symbol. A missing value keeps the level.

    An earlier result in `out` is replaced only with `overwrite`.
    """
    if split not in (None, *SPLITS):
        raise UserError(f"--split must be one of {', '.join(SPLITS)}, not {split!r}")
    overrides = dict(overrides or {})
    if data is not None:
        overrides["data.source"] = data
    with result_folder(out, output.FILES, overwrite) as staged:
        history: History = []
        stored = None
        if targets is not None:
            result, origin = _of_targets(source, targets, split, overrides)
        elif isinstance(source, Policy):
            result, settings = _of_policy(source, split, overrides)
            origin = Origin(run_name(out) if out else "", settings)
            stored = source.location
        else:
            given = _local_run(source)
            folder = find_policy(given)
            policy = Policy.load(folder, allow_imports=allow_imports)
            result, settings = _of_policy(policy, split, overrides)
            if folder.name == "policy":  # any other only lies beside what is there
                settings = settings_of_run(folder.parent) | settings
                history = output.read_history(folder.parent / "result.json")
            origin = Origin(run_name(str(source)), settings)
            stored = joined(str(source), folder.relative_to(given))
        analysis = _analysed(result, stored)
        if staged:
            output.write_analysis(analysis, staged, history=history, origin=origin)
    record = Record(analysis.summary, describe(result, origin), result.curve)
    report = None if out is None else inside(out, output.REPORT)
    return BacktestResult(analysis.summary, report, analysis, _record=record)


def origin_of(out: str | Path, experiment: "Experiment") -> Origin:
    return Origin(run_name(out), experiment.flat(), imports=bool(experiment.imports))


def run_name(location: str | Path) -> str:
    """Its folder's name, or that of the run or sweep of which it is a part."""
    path = Path(display(location) if is_remote(location) else os.path.abspath(local_path(location)))
    names = (part for part in reversed(path.parts) if part not in ("policy", "test", "best"))
    return next(names, "")


def settings_of_run(run: Path) -> Flat:
    """Empty if its experiment.yaml is missing or no longer valid: a backtest does without it."""
    from rllib_masked_trading.workflows.storage.resuming import stored_settings

    try:
        return stored_settings(read_yaml(run / "experiment.yaml"), "")
    except UserError:
        return {}


def inside(out: str | Path, name: str = "") -> Path | str:
    """Where the user finds a file of `out`: a path, or a URI without its credentials."""
    if is_remote(out):
        return f"{display(out).rstrip('/')}/{name}".rstrip("/")
    return local_path(out) / name


def _analysed(result: Backtest, stored: str | Path | None) -> Analysis:
    """`stored` is where its policy is, if it has one that is stored."""
    look, counted = count_look(stored, result) if stored and _is_a_look(result) else (None, True)
    doubt = None if counted else UNCOUNTED.format(display(str(stored)))
    return analyse(result, look=look, training_bars=_training_bars(result), doubt=doubt)


def _is_a_look(result: Backtest) -> bool:
    """Whether it trades any date on which its policy could be judged."""
    seen = np.ravel(data_of(result.policies[0]).seen)  # each start, then its end
    return bool((np.searchsorted(seen, result.curve.time, "right") % 2 == 0).any())


def _local_run(source: "str | os.PathLike[str] | Experiment") -> Path:
    if isinstance(source, MarketSettings) or str(source).endswith((".yaml", ".yml")):
        raise UserError(
            "an experiment has no policy to backtest. Give the folder that `train` wrote, or add "
            "--targets FILE to replay your own signals"
        )
    return local_copy(os.fspath(source)).absolute()


def _of_targets(
    source: "str | os.PathLike[str] | Policy | Experiment",
    targets: Targets,
    split: str | None,
    overrides: dict[str, object],
) -> tuple[Backtest, Origin]:
    from rllib_masked_trading.experiment import Experiment

    if isinstance(source, Policy):
        raise UserError("--targets needs an experiment, for its data, account and rules")
    if isinstance(source, Experiment):
        experiment = source.with_overrides(overrides)
    else:
        experiment = Experiment.load(source, overrides)
    experiment.require_market("--targets")
    bars = read_bars(experiment.data)
    _check_terms(experiment, bars, overrides)
    levels = read_targets(targets, bars, experiment.account.levels, experiment.data, MAX_LEVERAGE)
    account, period = experiment.account, None
    if split in PERIODS:
        period = split, split_times(experiment.data, bars)[split]
    if experiment.reads_volatility:
        account = with_bars_per_year(experiment, bars, split_times(experiment.data, bars)["train"])
    result = run_targets(levels, bars, account, experiment.rules, experiment.book, period)
    if isinstance(targets, str | os.PathLike):
        name, where = run_name(os.fspath(targets)), display(os.fspath(targets))
    else:
        name, where = "", type(targets).__name__
    return result, Origin(name, _data_settings(experiment), where)


def _check_terms(
    settings: MarketSettings, bars: Bars, overrides: Collection[str], trained: Collection[str] = ()
) -> None:
    """Refuse an entry of `by_symbol` that names no symbol. It may be spare if every symbol has its
    own, or if a policy was `trained` with it; but not if `overrides` set it for this backtest."""
    account = settings.account
    spare = account.by_symbol if set(bars.symbols) <= account.by_symbol.keys() else trained
    meant = {
        symbol: own
        for symbol, own in account.by_symbol.items()
        if symbol not in spare
        or any(f"{key}.".startswith(f"account.by_symbol.{symbol}.") for key in overrides)
    }
    check_symbols(bars, account.model_copy(update={"by_symbol": meant}), settings.data.symbols)


def _data_settings(settings: MarketSettings) -> Flat:
    return {f"data.{key}": value for key, value in settings.data.flat().items()}


def _of_policy(
    policy: Policy, split: str | None, overrides: dict[str, object]
) -> tuple[Backtest, Flat]:
    """Also the settings with which the bars were read."""
    trained, manifest = data_of(policy), policy.manifest
    (settings, bars), other_source = _read(policy, overrides), "data.source" in overrides
    _check_interval(bars, trained, settings.data.source_name)
    _check_terms(settings, bars, overrides, manifest.account.by_symbol)

    changed = {key: value for key, value in overrides.items() if not key.startswith("data.")}
    notes = [f"{key} is {value} here, not as in training" for key, value in changed.items()]
    if settings.book:
        settings.book.check_levels(settings.account.fixed_weights)
    if settings.account.levels != policy.positions:
        raise UserError(f"the levels cannot change once a policy is trained: {policy.positions}")
    if changed:
        account = with_bars_per_year(settings, bars, trained.periods["train"])
        update = {"account": account, "rules": settings.rules, "book": settings.book}
        policy = Policy(manifest.model_copy(update=update), policy.tensors)
    periods, same_bars = dict(trained.periods), _are_own(bars, settings.data, trained)
    if other_source and not same_bars:
        periods["test"] = (periods["test"][0], max(int(bars.time.max()) + 1, periods["test"][0]))
        split = split or "all"
    elif not same_bars:
        notes.append(
            f"warning: the bars of {settings.data.source_name} are not those that the policy was "
            "trained with. Its periods keep their dates; to trade later bars too, pass --data"
        )
    elif fingerprint(bars) == trained.fingerprint:
        notes += trained.other_costs(bars, settings.data.source_name)
    split = split or "test"

    dataset = prepare(settings.data, bars, spec=manifest.features, periods=periods)
    if dataset.periods[split].max() < 0:
        raise UserError(_no_bars(settings.data.source_name, bars, policy, split))
    fixed = {f"data.split.{name}": cut for name, cut in trained.settings["split"].items()}
    read = _data_settings(settings) | fixed | {"data.columns": trained.settings["columns"]}
    return replace(run_policy(policy, dataset, split), notes=tuple(notes)), read


def _read(policy: Policy, overrides: dict[str, object]) -> tuple[MarketSettings, Bars]:
    """A policy's own bars, wherever they are, are read as they were in training. What it was told
    of their jumps says nothing of any others."""
    trained, settings = data_of(policy), settings_of(policy, overrides)
    then = {key: trained.reading[key] for key in ("reader_version", "jumps")}
    if any(value != getattr(settings.data, key) for key, value in then.items()):
        own = settings_of(policy, {f"data.{key}": value for key, value in then.items()} | overrides)
        with contextlib.suppress(UserError):
            if _are_own(bars := read_bars(own.data), own.data, trained):
                return own, bars
    return settings, read_bars(settings.data)


def _are_own(bars: Bars, read_with: DataSettings, trained: DataSpec) -> bool:
    return fingerprint(bars) == trained.fingerprint or read_with.makes_the_bars_of(trained.settings)


def _training_bars(result: Backtest) -> Bars | None:
    """For the tuned baselines on other data, if they are on this machine and have not changed."""
    if not result.policies:
        return None
    (policy,) = result.policies
    if fingerprint(result.scenario.bars) == data_of(policy).fingerprint:
        return None
    with contextlib.suppress(UserError, OSError):
        data = settings_of(policy, {}).data
        if not any("://" in source for source in data.sources.values()):
            bars = read_bars(data)
            return bars if _are_own(bars, data, data_of(policy)) else None
    return None


def _check_interval(bars: Bars, trained: DataSpec, source: str) -> None:
    interval = bar_interval(bars)
    if len(bars) > len(bars.symbols) and trained.matching(interval) is None:
        raise UserError(
            f"the bars of {source} are {duration(interval)} apart, but the policy "
            f"learned on bars {duration(trained.interval)} apart. Resample them, or train on "
            "this interval"
        )


def _no_bars(source: str, bars: Bars, policy: Policy, split: str) -> str:
    assert policy.manifest.features
    needed = policy.manifest.features.lookback + 1
    if split == "all":
        return f"{source} is too short: this policy needs {needed} bars of a symbol for one trade"
    start, end = data_of(policy).periods[split]
    if start >= end:
        return f"this policy was trained with no {split} period; backtest it with another --split"
    return (
        f"{source} has no bars to trade in the policy's {split} period, which starts at "
        f"{iso_time(start)}: it runs from {iso_time(bars.time.min())} to "
        f"{iso_time(bars.time.max())}, and the first trade takes {needed} bars. Use --split all"
    )
