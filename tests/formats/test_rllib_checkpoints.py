"""RLlib's pickled checkpoints of the first release must keep working. Never rewrite the archive.

Each was saved after one iteration. Its `expected.json` holds a batch, and what the module then
made of it. The config of `trading_a2c` holds a built Market, and has evaluation on.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModule

ARCHIVE = Path(__file__).with_name("rllib_v1.tar.xz")
NAMES = ["array_ppo", "array_dqn", "trading_a2c", "stock_ppo"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rllib")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def expected(checkpoint):
    return json.loads((checkpoint / "expected.json").read_text())


@torch.no_grad()
def assert_acts_as_it_did(module, then):
    masks = torch.tensor(then["masks"])
    batch = {"obs": {"observations": torch.tensor(then["observations"]), "action_mask": masks}}
    outputs = module.forward_inference(batch)
    if "actions" in outputs:
        actions, scores = outputs["actions"], module.compute_q_values(batch)["qf_preds"]
    else:
        actions, scores = outputs["action_dist_inputs"].argmax(1), outputs["action_dist_inputs"]
    assert actions.tolist() == then["actions"]
    assert scores[masks].tolist() == pytest.approx(then["scores"], abs=1e-5)
    if then["values"]:
        assert module.compute_values(batch).tolist() == pytest.approx(then["values"], abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_it_loads_as_a_module(folder, name):
    path = folder / name / "learner_group/learner/rl_module/default_policy"
    assert_acts_as_it_did(RLModule.from_checkpoint(path), expected(folder / name))


@pytest.mark.filterwarnings("error:.*no effect")
@pytest.mark.parametrize("name", NAMES)
def test_it_loads_as_an_algorithm_and_trains_on(folder, name, ray_cluster):
    then = expected(folder / name)
    algorithm = Algorithm.from_checkpoint(str(folder / name))
    try:
        assert_acts_as_it_did(algorithm.get_module(), then)
        result = algorithm.train()
        with pytest.raises(AssertionError):  # it has learned
            assert_acts_as_it_did(algorithm.get_module(), then)
    finally:
        algorithm.stop()
    assert result["training_iteration"] == 2
    assert result["num_env_steps_sampled_lifetime"] == pytest.approx(2 * then["steps"], abs=2)
    if name == "trading_a2c":
        for episodes in (result["env_runners"], result["evaluation"]["env_runners"]):
            assert 0 < episodes["episode_len_mean"] <= 24  # the Market's own episode length
            assert -0.1 < episodes["episode_return_min"] < episodes["episode_return_max"] < 0.1
