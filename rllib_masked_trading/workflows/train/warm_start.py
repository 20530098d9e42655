"""A warm start: what a new run takes from an earlier policy, and whether the two fit."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rllib_masked_trading.data.bars import duration, iso_time
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.policy.saved.feature_ranges import widest
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.settings import read_yaml
from rllib_masked_trading.workflows.storage.folders import display, local_copy
from rllib_masked_trading.workflows.train.env_task import EnvTask
from rllib_masked_trading.workflows.train.fixed_settings import changed_settings

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.rllib.algorithms import ArrayAlgorithm

PARENT = "parent"  # in a run's folder: a copy of the policy that it was started from


@dataclass(frozen=True)
class Parent:
    """A policy as data. Only the new experiment names code that runs."""

    manifest: Manifest
    tensors: store.Tensors
    name: str = "the policy"  # for messages
    folder: Path | None = None

    @classmethod
    def load(cls, source: Policy | str | os.PathLike[str]) -> Self:
        if isinstance(source, Policy):
            return cls(source.manifest, source.tensors)
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"start_from takes a run's path or a Policy, not {source!r:.80}")
        folder = store.find_policy(local_copy(os.fspath(source)))
        return cls(*store.read_policy(folder), display(os.fspath(source)), folder)

    def save(self, folder: Path) -> None:
        store.write_policy(folder, self.manifest, self.tensors)

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(self.manifest, self.tensors)

    def check(self, experiment: Experiment) -> None:
        """Refuse settings under which the weights would not fit, or would mean something else."""
        network, env = self.manifest.network, self.manifest.env
        if network.rl_module or (env and env.steps):
            raise self._misfit("its network is RLlib's own module, or needs RLlib's connectors")
        if bool(self.manifest.features) == bool(experiment.env):
            was, now = ("bars", "an env") if experiment.env else ("an env", "bars")
            raise self._misfit(f"it was trained on {was}, and this experiment has {now}")
        if changed := changed_settings(self.manifest, self.tensors, experiment):
            raise self._misfit(", ".join(changed))

    def scaled(self, task: Dataset | EnvTask) -> Dataset | EnvTask:
        """The bars as the parent sees them. What the features need of a calendar, of contexts and
        of a universe is still that of the new bars."""
        if isinstance(task, EnvTask):
            self._check_spaces(task)
            return task
        old, data = self.manifest.features, self.manifest.data
        assert old and data
        if data.matching(task.interval) is None:
            then, now = duration(data.interval), duration(task.interval)
            raise self._misfit(f"it learned on bars {then} apart, and data.source's are {now}")
        if _zone(old) and _zone(task.spec) not in (None, _zone(old)):
            then, now = str(_zone(old)), str(_zone(task.spec))
            raise self._misfit(f"data.exchange_timezone was {then} and is now {now}")
        spec = task.spec.model_copy(update={"mean": old.mean, "scale": old.scale})
        features = spec.compute(task.bars)
        return replace(task, spec=spec, features=features, volatility=data.volatility)

    def warn_of_seen_test(self, task: Dataset | EnvTask) -> None:
        """Before training. Call it from the public function."""
        if isinstance(task, Dataset) and (data := self.manifest.data):
            (start, end), times = task.spans["test"], task.bars.time
            if data.has_seen(times[(times >= start) & (times < end)]):
                warnings.warn(
                    f"{self.name} or an ancestor of it was trained or chosen on bars up to "
                    f"{iso_time(data.seen[-1][1])}, so this run's test period, from "
                    f"{iso_time(start)}, is not held out; give data.split.test a later date",
                    stacklevel=3,
                )

    def start(self, members: Sequence["ArrayAlgorithm"]) -> None:
        """Each member starts from the parent's own, or all from its one network."""
        parts = store.member_tensors(self.manifest, self.tensors)
        for member, tensors in zip(members, parts * (len(members) // len(parts)), strict=True):
            member.start_from(tensors)
            for name, array in member.network.tensors().items():
                if not (name.startswith("space.") or np.array_equal(array, tensors[name])):
                    raise self._misfit(
                        f"its {name} is never trained, and algorithm.network now builds another, "
                        "perhaps from run.seed"
                    )

    def handed_down(self, child: Manifest) -> Manifest:
        update: dict[str, Any] = {"ancestors": (*self.manifest.ancestors, self.fingerprint)}
        if (new := child.data) and (old := self.manifest.data):
            ranges = widest(old.feature_ranges, new.feature_ranges) or new.feature_ranges
            update["data"] = new.model_copy(
                update={"inherited": old.seen, "feature_ranges": ranges}
            )
        return child.model_copy(update=update)

    def _check_spaces(self, task: EnvTask) -> None:
        network, env, new = self.manifest.network, self.manifest.env, task.spaces
        for name in ("observation", "mask", "action") if env else ():
            then, now = (getattr(spaces, name).build() for spaces in (env, new))
            if then != now:
                raise self._misfit(f"env's {name} space was {then!s:.200} and is now {now!s:.200}")
        if (outputs := new.layout().output_size) != network.actions:  # format 1 has no spaces
            raise self._misfit(f"env had {network.actions} actions and now has {outputs}")

    def _misfit(self, problem: str) -> UserError:
        return UserError(
            f"cannot start from {self.name}: {problem}. Change that back, or train without --from"
        )


def experiment_of(
    given: Experiment | Mapping[str, Any] | str | os.PathLike[str] | None,
    overrides: Mapping[str, Any] | None,
    parent: Parent | None,
) -> Experiment:
    """The one that was given, or else that of the parent's run."""
    if given is not None:
        return Experiment.load(given, overrides)
    if not parent:
        raise UserError("give an experiment to train, or a run to start from with --from")
    path = parent.folder.absolute().parent / "experiment.yaml" if parent.folder else None
    if not (path and path.is_file()):
        raise UserError(f"{parent.name} has no experiment.yaml; give the experiment to train")
    if named := Experiment.parse(read_yaml(path), str(path)).imports.values():
        raise UserError(
            f"the experiment of {parent.name} names {' and '.join(named)}, and training would run "
            "that code; if you trust it, give its experiment.yaml before --from"
        )
    return Experiment.load(path, overrides)


def resumed_parent(run: Path, header: dict[str, Any] | None, given: Parent | None) -> Parent | None:
    """The one that the run began with. `header` is that of its checkpoint, if it has one."""
    kept = Parent.load(run / PARENT) if (run / PARENT).exists() else None
    if not (header or kept):
        return given
    began = header["state"].get("parent") if header else kept and kept.fingerprint
    if given and given.fingerprint != began:
        raise UserError(
            f"cannot resume: this run was not started from {given.name} as that is now. Leave out "
            "--from, or start a new run with another --out"
        )
    if began and not (given or (kept and kept.fingerprint == began)):
        raise UserError(
            f"cannot resume: {run / PARENT} is not the policy {began} that this run was started "
            "from. Give that one with --from"
        )
    return (given or kept) if began else None


def _zone(spec: FeatureSpec) -> str | None:
    return spec.calendar.timezone if spec.calendar else None
