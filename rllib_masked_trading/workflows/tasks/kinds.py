"""The one place that tells the kinds of task apart."""

from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.workflows.tasks.env import EnvTask
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.tasks.protocol import Task


def kind_of(experiment: Experiment) -> type[Task]:
    return EnvTask if experiment.env else MarketTask


def kind_learned(manifest: Manifest) -> type[Task]:
    return MarketTask if manifest.features else EnvTask


def load_task(experiment: Experiment) -> Task:
    return kind_of(experiment).load(experiment)
