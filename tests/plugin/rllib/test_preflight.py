import pytest
import ray
import torch

from rllib_masked_trading import MaskedPPOConfig, UserError


def test_a_wrong_class_is_refused_before_ray_starts():
    config = MaskedPPOConfig().environment("Taxi-v3")
    with pytest.raises(UserError, match=r"network torch.nn.modules.linear:Linear cannot be built"):
        config.training(network=torch.nn.Linear).build_algo()
    assert not ray.is_initialized()
