import pytest
import torch
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_masked_trading import MaskedDQNConfig, MaskedPPOConfig
from rllib_masked_trading.plugin.replacing import replaced
from tests.masking.envs import StrictEnv
from tests.plugin.arrays import built, small


class WithOpponent(StrictEnv):
    def __init__(self, config):
        super().__init__(config)
        with built(small(MaskedDQNConfig)) as opponent:
            self.opponent = opponent.get_module()


def test_an_env_may_build_an_algorithm_of_its_own(ray_cluster):
    before = dict(vars(EnvRunnerGroup)), torch.use_deterministic_algorithms
    config = small(MaskedPPOConfig, WithOpponent).env_runners(num_envs_per_env_runner=1)
    with built(config) as algorithm:
        assert algorithm.train()["num_env_steps_sampled_lifetime"] == 256
    assert (dict(vars(EnvRunnerGroup)), torch.use_deterministic_algorithms) == before


@pytest.mark.parametrize("original", [{}, {"part": "theirs"}])
def test_blocks_that_overlap_as_in_threads_leave_the_original(original):
    owner = type("Library", (), original)
    first, second = replaced(owner, "part", 1), replaced(owner, "part", 2)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert owner.part == 2
    second.__exit__(None, None, None)
    assert getattr(owner, "part", None) == original.get("part")
