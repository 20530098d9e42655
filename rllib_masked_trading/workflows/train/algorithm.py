"""An experiment as a live RLlib Algorithm. Needs a running Ray, and never sees the test period."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from gymnasium.spaces import Box

from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.market.envs import trading_spaces
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.masking.spaces import OBSERVATIONS
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.policy.manifest import Manifest, NetworkSpec, trading_manifest
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.storage.checkpoints import read_checkpoint, write_checkpoint
from rllib_masked_trading.workflows.train.callbacks import Metrics
from rllib_masked_trading.workflows.train.env_task import EnvTask, MadeEnv

if TYPE_CHECKING:
    from rllib_masked_trading.plugin.config import ArrayConfig


def training_market(experiment: Experiment, dataset: Dataset) -> Market:
    return Market.build(experiment, dataset, "train", experiment.algorithm.episode_length)


def try_network(experiment: Experiment, market: Market) -> None:
    """Refuse a user's class that cannot work, with no need of Ray."""
    if "algorithm.network" in experiment.imports:
        from rllib_masked_trading.networks.network import Network  # torch takes seconds to import

        space = trading_spaces(market)[0][OBSERVATIONS]
        assert isinstance(space, Box)
        Network(space, len(market.levels), experiment.algorithm.architecture())


def manifest_of(network: NetworkSpec, experiment: Experiment, task: Dataset | EnvTask) -> Manifest:
    if isinstance(task, EnvTask):
        return Manifest(network=network, env=task.spaces)
    return trading_manifest(network, experiment, task)


def _config(experiment: Experiment, task: Market | EnvTask) -> "ArrayConfig":
    from rllib_masked_trading.plugin.algorithms import CONFIGS  # RLlib takes seconds to import
    from rllib_masked_trading.plugin.config import ITERATION_STEPS

    run, algorithm = experiment.run, experiment.algorithm
    clamp = experiment.reward.model_dump(include={"clamp", "clamp_alpha", "clamp_moving_win_bound"})
    # The user has been told of idle keys, and each trial's config would tell them again.
    idle = [key for key in type(algorithm).model_fields if not algorithm.uses(key)]
    idle += [] if algorithm.forecaster.enabled else ["forecaster"]
    config, names = CONFIGS[algorithm.name](), task.names if isinstance(task, Market) else 1
    if isinstance(task, EnvTask):
        idle.append("episode_length")
        task.maker.share()
        config.environment(MadeEnv, env_config={"maker": task.maker})
        config.training(reward_scale=experiment.reward.scale or task.reward_scale)
    else:
        config.environment("MaskedTrading-v0", env_config={"market": task})
    return (
        config.env_runners(
            num_env_runners=run.runners,
            num_envs_per_env_runner=run.envs,
            num_gpus_per_env_runner=run.gpus_per_runner,
        )
        .learners(
            num_learners=run.learners,
            num_cpus_per_learner=1,
            num_gpus_per_learner=run.gpus_per_learner,
        )
        .training(
            **algorithm.model_dump(exclude={"name", *idle}),
            total_steps=run.steps,
            reward_clamp=clamp,
            torch_threads=run.threads,
            workers=run.workers,
            gpus_per_worker=run.gpus_per_worker,
            iteration_steps=-(-ITERATION_STEPS * run.stride // names),
        )
        .debugging(seed=run.seed)
    )


class Training:
    def __init__(
        self, experiment: Experiment, dataset: Dataset | EnvTask, market: Market | None = None
    ) -> None:
        self.experiment, self.dataset = experiment, dataset
        if isinstance(dataset, EnvTask):
            config = _config(experiment, dataset)
        else:
            config = _config(experiment, market or training_market(experiment, dataset))
        ray_private.silence_deprecations()
        logging.getLogger("ray.rllib").setLevel(logging.ERROR)
        self.algorithm = config.build_algo()
        self.manifest = manifest_of(self.algorithm.network_spec(), experiment, dataset)

    @property
    def steps(self) -> int:
        return self.algorithm.steps

    def iterate(self, limit: int) -> Metrics:
        """One iteration, cut short on reaching `limit` steps. Returns its metrics, flat."""
        before, self.algorithm.step_limit = self.steps, limit
        result = self.algorithm.train()
        return {
            "training_iteration": result["training_iteration"],
            "steps": self.steps,
            "steps_per_second": (self.steps - before) / result["time_this_iter_s"],
            **{key: result[key] for key in ("time_this_iter_s", "timestamp")},
            **result["env_runners"],
            **result["learners"]["default_policy"],
        }

    def advance(self, steps: int) -> None:
        """Train until `steps` have been sampled, with no validation. Benchmarks time this."""
        while self.steps < steps:
            self.iterate(steps)

    def policy(self) -> Policy:
        """A copy of the present weights. Nothing else in a workflow reaches into the network."""
        return Policy(self.manifest, self.algorithm.network.tensors())

    def save(self, folder: Path) -> None:
        state = self.algorithm.training_state()
        write_checkpoint(folder, state, self.experiment, self.dataset.fingerprint)

    def restore(self, folder: Path) -> None:
        """Go on from a checkpoint, with this experiment's own hyperparameters."""
        self.algorithm.resume_training(read_checkpoint(folder))

    def close(self) -> None:
        self.algorithm.stop()
