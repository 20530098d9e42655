"""Getting one round of samples from the env runners, whichever of them are alive."""

import time
import warnings
from typing import Any

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_masked_trading.market.market import Market
from rllib_masked_trading.plugin.distributed.shipping import send_by_value
from rllib_masked_trading.plugin.failure import unwrapped
from rllib_masked_trading.plugin.rllib.runner import Sample, SampleRequest

TAG = "fill"


class Sampler:
    def __init__(
        self, group: EnvRunnerGroup, market: Market | None, config: AlgorithmConfig
    ) -> None:
        self._group, self._market, self._config = group, market, config
        self.remote = config.num_env_runners > 0
        self._shared = share(market) if market and self.remote else None
        self._asked = False
        self.restarted: set[int] = set()  # runners that came back, for callbacks to be told of

    def ask(self, weights: dict[str, Any], steps: int) -> None:
        """Start the remote runners on their next rollouts, unless they are at them already."""
        if self.remote and not self._asked:
            self.restarted.update(self._group.probe_unhealthy_env_runners())
            request = SampleRequest(weights, steps, self._shared)
            self._group.foreach_env_runner_async(lambda runner: runner.fill(request), TAG)
            self._asked = True

    def take(self, weights: dict[str, Any], steps: int) -> list[Sample]:
        """One sample from each live runner, in the order of the runners."""
        deadline = time.monotonic() + self._config.sample_timeout_s
        while self.remote:
            self.ask(weights, steps)
            if samples := self.drain():
                return samples
            if not self._config.num_gpus_per_env_runner:
                warnings.warn("no env runner answers, so the driver samples for now", stacklevel=1)
                break
            if time.monotonic() > deadline:
                raise RuntimeError("no GPU env runner came back within sample_timeout_s")
            time.sleep(0.5)
        return [self._group.local_env_runner.fill(SampleRequest(weights, steps, self._market))]

    def logged(self) -> list[dict[str, Any]]:
        """What callbacks have logged on each runner since the last call."""
        answers = self._group.foreach_env_runner(
            lambda runner: runner.get_metrics(), timeout_seconds=self._config.sample_timeout_s
        )
        return [unwrapped(answer) for answer in answers]

    def drain(self) -> list[Sample]:
        """Wait for what was asked."""
        if not self._asked:
            return []
        self._asked = False
        answers = self._group.fetch_ready_async_reqs(
            tags=TAG, timeout_seconds=self._config.sample_timeout_s
        )
        return [unwrapped(answer) for _, answer in sorted(answers, key=lambda pair: pair[0])]


def share(market: Market) -> ray.ObjectRef:
    """Put the market in the object store once; the runners of a node then map the same pages."""
    send_by_value(market.mask_function, market.reward_function)
    return ray.put(market)
