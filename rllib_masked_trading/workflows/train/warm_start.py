"""A warm start: what a new run takes from an earlier policy, and whether the two fit."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rllib_masked_trading.data.settings import FIRST_FEATURES
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import NEUTRAL_FEATURES, Experiment
from rllib_masked_trading.imports import import_paths_in
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.policy.saved.feature_ranges import widest
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.settings import read_yaml
from rllib_masked_trading.workflows.storage.folders import display, local_copy
from rllib_masked_trading.workflows.tasks.kinds import kind_learned, kind_of
from rllib_masked_trading.workflows.tasks.protocol import MisfitError, Task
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
        if (was := kind_learned(self.manifest)) is not (now := kind_of(experiment)):
            raise self._misfit(f"it was trained on {was.KIND}, and this experiment has {now.KIND}")
        if changed := changed_settings(self.manifest, self.tensors, experiment):
            raise self._misfit(", ".join(changed))

    def scaled(self, task: Task) -> Task:
        """The task as the parent sees it."""
        try:
            return task.continued_from(self.manifest)
        except MisfitError as error:
            raise self._misfit(str(error)) from None

    def warn_of_seen_test(self, task: Task) -> None:
        """Before training. Call it from the public function."""
        if seen := task.test_seen_by(self.manifest):
            warnings.warn(f"{self.name} or an ancestor of it {seen}", stacklevel=3)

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
        experiment, spec = Experiment.load(given, overrides), parent and parent.manifest.features
        # Whichever default a book's parent had, since these bars might get the other.
        if experiment.book and spec and spec.features in (list(FIRST_FEATURES), NEUTRAL_FEATURES):
            return experiment.inheriting({"data.features": spec.features})
        return experiment
    if not parent:
        raise UserError("give an experiment to train, or a run to start from with --from")
    path = parent.folder.absolute().parent / "experiment.yaml" if parent.folder else None
    if not (path and path.is_file()):
        raise UserError(f"{parent.name} has no experiment.yaml; give the experiment to train")
    stored = Experiment.parse(read_yaml(path), str(path))
    in_config = sorted(import_paths_in(stored.env and stored.env.config))
    if named := [*stored.imports.values(), *in_config]:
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
