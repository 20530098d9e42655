import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.conformance import check_masked_env
from rllib_masked_trading.masking.wrapper import MaskedEnv
from tests.masking.envs import BAD_MASKS, StrictEnv


@pytest.mark.parametrize("actions", [spaces.Discrete(100), spaces.MultiDiscrete([3, 7])])
def test_it_steps_only_legal_actions(actions):
    env = StrictEnv(actions=actions, legal=1)
    check_masked_env(env, steps=200)
    assert len(env.log) == 200


def test_taxi_passes_once_wrapped():
    with pytest.raises(MaskError, match=r"wrap it in .*MaskedEnv"):
        check_masked_env(gym.make("Taxi-v3"))
    check_masked_env(MaskedEnv(gym.make("Taxi-v3")))


@pytest.mark.parametrize(("at", "when"), [(0, "reset"), (2, "step 2")])
@pytest.mark.parametrize("fault", BAD_MASKS)
def test_it_says_what_is_wrong_and_when(fault, at, when):
    spoil, cause = BAD_MASKS[fault]
    with pytest.raises(MaskError, match=f"At {when} of episode 0: .*{cause}"):
        check_masked_env(StrictEnv(spoil=spoil, spoil_at=at))


def test_it_finds_an_inverted_mask():
    env = StrictEnv(spoil=lambda o: {**o, "action_mask": 1 - o["action_mask"]})
    with pytest.raises(MaskError, match=r"which its mask allows.*1 means legal"):
        check_masked_env(env)


def test_it_finds_an_observation_outside_its_space():
    env = StrictEnv(spoil=lambda o: {**o, "observations": np.full(3, 7, np.float32)})
    with pytest.raises(MaskError, match="outside its space"):
        check_masked_env(env)


def test_it_finds_two_masks_that_disagree():
    env = StrictEnv()
    env.action_masks = lambda: np.ones(5)
    with pytest.raises(MaskError, match=r"action_masks\(\) disagrees"):
        check_masked_env(env)
