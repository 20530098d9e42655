"""`MeanStdFilter` across runners, against NumPy's statistics of all that they saw."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.filter import RunningStat

from rllib_masked_trading.plugin.stock.connectors import InnerPipeline

SPACE = spaces.Dict(observations=spaces.Box(0, 1e3, (2, 2)), action_mask=spaces.MultiBinary(2))


def pipeline():
    return InnerPipeline(SPACE, spaces.Discrete(2), connectors=[MeanStdFilter()])


def test_each_observation_counts_once_though_messages_are_lost_late_or_repeated():
    rng, seen = np.random.default_rng(0), []
    driver, runners = pipeline(), [pipeline(), pipeline()]
    reports = []
    for turn in range(12):
        if turn == 6:  # a restart
            driver.merge_states([runners[0].get_state()])
            runners[0] = pipeline()
        for place, runner in enumerate(runners):
            for _ in range(rng.integers(4)):
                seen.append(rng.normal(100 + 5 * place + turn, 1, (2, 2)))
                masked = {"observations": seen[-1], "action_mask": np.ones(2)}
                episodes = [SingleAgentEpisode(observations=[masked])]
                runner(rl_module=None, batch={}, episodes=episodes)
            reports.append(runner.get_state())
        merged = driver.merge_states([reports[i] for i in rng.integers(len(reports), size=3)])
        driver.set_state(merged)
        runners[rng.integers(2)].set_state(merged)
    merged = driver.merge_states([runner.get_state() for runner in runners])
    total = RunningStat.from_state(merged["MeanStdFilter"][None]["running_stats"][0])
    assert total.n == len(seen)
    assert total.mean == pytest.approx(np.mean(seen, 0), rel=1e-9)
    assert total.std == pytest.approx(np.std(seen, 0, ddof=1), rel=1e-6)
