"""`evaluate`: a saved policy on other instances of an env, or other sizes. It needs no Ray."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rllib_masked_trading.data.locations import overridden
from rllib_masked_trading.envs.settings import EnvSettings
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.episodes import Episode
from rllib_masked_trading.evaluation.report import returns
from rllib_masked_trading.evaluation.report.about import Origin
from rllib_masked_trading.evaluation.report.output import REPORT
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.files import write_file
from rllib_masked_trading.imports import IF_TRUSTED, import_paths_in, importing_from
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.policy.decide.decision import plain
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved.store import find_policy
from rllib_masked_trading.settings import read_yaml
from rllib_masked_trading.workflows.backtest import inside, run_name
from rllib_masked_trading.workflows.storage.folders import local_copy
from rllib_masked_trading.workflows.storage.results import result_folder
from rllib_masked_trading.workflows.tasks.env import TEST, EnvTask
from rllib_masked_trading.workflows.tasks.env_maker import makes_only_an_env

MAX_SAMPLES, MAX_PLAYS = 100_000, 10_000_000


@dataclass(frozen=True)
class Evaluation:
    summary: Summary = field(repr=False)
    """summary.json."""
    episodes: list[dict[str, Any]] = field(repr=False)
    """actions.json: the `seed`, `sample`, `return`, `info` and `actions` of each."""
    report: Path | str | None
    """Where report.html is: a path, a URI, or None without `out`."""


def evaluate(
    source: str | os.PathLike[str] | Policy,
    *,
    overrides: Mapping[str, Any] | None = None,
    samples: int = 1,
    seed: int | None = None,
    out: str | Path | None = None,
    allow_imports: bool = False,
    overwrite: bool = False,
) -> Evaluation:
    """Run a policy (a run, a policy folder or a `Policy`) on `env.episodes` instances, whose seeds
    count up from `seed`. By default they are those of the run's test.

    `overrides` may change `env` and `run.metric`. Without a run they must name the env. Each
    instance is run `samples` times, greedily first, and the best by `run.metric` is kept.
    """
    if not 1 <= samples <= MAX_SAMPLES:
        raise UserError(f"--samples must be from 1 to {MAX_SAMPLES:,}, not {samples}")
    seed = TEST if seed is None else seed
    if not 0 <= seed < 2**31:
        raise UserError(f"--seed must be 0 or more, and under 2**31, not {seed}")
    with result_folder(out, returns.FILES, overwrite) as staged, ExitStack() as stack:
        given = None if isinstance(source, Policy) else local_copy(os.fspath(source)).absolute()
        run = given and _run_of(find_policy(given))
        foreign = [] if allow_imports else _folders_of(given, run)
        stack.enter_context(importing_from(Path.cwd(), but_not=foreign))
        policy = Policy.load(given, allow_imports=allow_imports) if given else source
        assert isinstance(policy, Policy)
        name = run_name(str(source)) if given else ""
        if policy.manifest.features:
            raise UserError(
                "this policy trades bars, so use backtest; evaluate is for an env's policy"
            )
        experiment = _experiment(run, dict(overrides or {}), allow_imports)
        assert experiment.env
        if experiment.env.episodes * samples > MAX_PLAYS:
            raise UserError(f"env.episodes times --samples may be at most {MAX_PLAYS:,}")
        task = EnvTask.load(experiment)
        task.require_fit(policy)
        played, summary = task.judge(policy, seed, samples)
        summary = {"format_version": returns.FORMAT_VERSION, "kind": returns.KIND, **summary}
        summary |= {"fingerprint": policy.fingerprint, "env_config": experiment.env.config}
        layout = task.spaces.layout()
        records = [_record(episode, layout) for episode in played]
        if staged:
            lines = ",\n".join(json.dumps(record) for record in records)
            write_file(staged / returns.ACTIONS, f"[\n{lines}\n]\n".encode())
            returns.write_returns(summary, staged, [], origin=Origin(name))
    return Evaluation(summary, records, None if out is None else inside(out, REPORT))


def _run_of(policy: Path) -> Path | None:
    is_runs = policy.name == "policy" and (policy.parent / "experiment.yaml").is_file()
    return policy.parent if is_runs else None


def _folders_of(given: Path | None, run: Path | None) -> list[Path]:
    """All that may have been downloaded with a policy."""
    sweep = run.parent if run and run.name == "best" else None
    return [folder for folder in (given, run, sweep) if folder]


def _experiment(run: Path | None, overrides: dict[str, Any], allow_imports: bool) -> Experiment:
    for key in overrides:
        if key.partition(".")[0] != "env" and key != "run.metric":
            raise UserError(f"{key} cannot change here; evaluate can --set env.* and run.metric")
    values: dict[str, Any] = {}
    stored = None
    if run:
        path = run / "experiment.yaml"
        stored = Experiment.parse(read_yaml(path), str(path)).inheriting(Experiment.added_keys())
        values = stored.model_dump(include={"env": True, "run": {"metric", "envs"}})
    if not (values := overridden(values, overrides)).get("env"):
        raise UserError("this policy has no run that names its env; add --set env.name=NAME")
    experiment = Experiment.parse(values, "the evaluation")
    assert experiment.env
    if stored and stored.env and not allow_imports:
        _require_only_an_env(stored.env, experiment.env, "env.name" in overrides)
    return experiment


def _require_only_an_env(stored: EnvSettings, used: EnvSettings, user_named_it: bool) -> None:
    """A stored file may choose an env, and no other code."""
    # An env may import and call these, as the trading env does.
    if paths := import_paths_in(stored.config) & import_paths_in(used.config):
        named = f"{min(paths):.200} in env.config"
    elif not (user_named_it or used.name != stored.name or makes_only_an_env(stored)):
        named = f"{used.name} as its env, which is not an env class"
    else:
        return
    raise UserError(f"this run names {named}, and evaluating it could run that code; {IF_TRUSTED}")


def _record(episode: Episode, layout: ActionLayout) -> dict[str, Any]:
    rows = episode.actions
    actions = rows.tolist() if layout.is_flat else [plain(layout.from_columns(a)) for a in rows]
    return episode.play._asdict() | {
        "return": float(episode.rewards.sum()),
        "cut_short": episode.cut_short,
        "info": episode.numbers,
        "actions": actions,
    }
