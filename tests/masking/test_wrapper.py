import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.wrapper import MaskedEnv
from tests.masking.envs import StrictEnv


class Scripted(gym.Env):
    """Gives `masks` in turn in `info`, and ends with the last."""

    observation_space = spaces.Discrete(9)

    def __init__(self, masks, action_space=None):
        self.masks, self.action_space = masks, action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, self.info()

    def step(self, action):
        self.t += 1
        return self.t, 0.0, self.t == len(self.masks) - 1, False, self.info()

    def info(self):
        return {} if self.masks[self.t] is None else {"action_mask": self.masks[self.t]}


class ByMethod(Scripted):
    def info(self):
        return {}

    def action_masks(self):
        return self.masks[self.t]


def test_taxi_gets_its_own_mask_at_reset_and_at_each_step():
    env = MaskedEnv(gym.make("Taxi-v3"))
    env.action_space.seed(0)
    observation, info = env.reset(seed=0)
    for _ in range(30):
        expected = env.unwrapped.action_mask(observation["observations"]).tolist()
        assert observation in env.observation_space
        assert observation["action_mask"].tolist() == expected
        assert info["action_mask"].tolist() == env.action_masks().tolist() == expected
        observation, _, _, _, info = env.step(env.action_space.sample(observation["action_mask"]))


@pytest.mark.parametrize("kind", [Scripted, ByMethod])
def test_both_conventions_work_under_other_wrappers(kind):
    env = MaskedEnv(gym.wrappers.TimeLimit(kind([[True, False, True], [0, 1, 0], [0, 0, 0]]), 9))
    masks = [env.reset()[0], env.step(0)[0], env.step(1)[0]]
    assert [m["action_mask"].tolist() for m in masks] == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_every_mask_handed_out_is_a_copy():
    source = np.array([1, 0, 1], np.int8)
    env = MaskedEnv(Scripted([source]))
    observation, info = env.reset()
    source[:] = info["action_mask"][:] = env.action_masks()[:] = 0
    assert observation["action_mask"].tolist() == env.action_masks().tolist() == [1, 0, 1]


def test_a_mask_for_each_branch_is_joined():
    actions = spaces.MultiDiscrete([2, 3])
    env = MaskedEnv(Scripted([([0, 1], [1, 0, 1])], actions))
    assert env.reset()[0]["action_mask"].tolist() == [0, 1, 1, 0, 1]
    with pytest.raises(MaskError, match="length must be 2"):
        MaskedEnv(Scripted([([1, 0, 1], [0, 1])], actions)).reset()


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (None, "missing"),
        ([0, 0, 0], "empty"),
        ([1, 1], "length"),
        (np.ones((2, 3)), "must have shape"),
    ],
)
def test_a_bad_mask_in_mid_episode_is_an_error(mask, cause):
    env = MaskedEnv(Scripted([[1, 1, 1], mask, [1, 1, 1]]))
    env.reset()
    with pytest.raises(MaskError, match=cause):
        env.step(0)


def test_envs_that_it_cannot_adapt_are_refused():
    with pytest.raises(MaskError, match="missing"):
        MaskedEnv(gym.make("CartPole-v1")).reset()
    with pytest.raises(MaskError, match="continuous"):
        MaskedEnv(gym.make("Pendulum-v1"))
    with pytest.raises(MaskError, match="already holds"):
        MaskedEnv(StrictEnv())
