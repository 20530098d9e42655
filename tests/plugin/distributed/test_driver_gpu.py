"""Ray counts the GPUs that it is told of, so these need none."""

import pytest
import ray

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.plugin.distributed import driver_gpu
from rllib_masked_trading.workflows.cluster import ray_session


@pytest.mark.ray
def test_no_actor_gets_the_gpu_that_the_driver_holds(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with ray_session(num_gpus=2):
        gpus = ray.remote(num_gpus=1)(ray.get_gpu_ids)
        first, second = driver_gpu.Reservation(1), driver_gpu.Reservation(0.5)
        assert {first.index, second.index} == {0, 1}
        with monkeypatch.context() as patch, pytest.raises(UserError, match="other work"):
            patch.setattr(driver_gpu, "PATIENCE", 1)
            driver_gpu.Reservation(1)
        second.release()
        assert str(ray.get(gpus.remote(), timeout=120)[0]) == "53"[second.index]
