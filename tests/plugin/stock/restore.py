"""Run by a test in a fresh process: restores checkpoints and prints what they do, as JSON."""

import json
import sys
from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module.rl_module import RLModule


def behaviour(module):
    """The module's greedy actions on a fixed batch, in which only actions 1 and 3 are legal."""
    observations = 9 * torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    masks = torch.tensor([[0, 1, 0, 1, 0]] * 40)
    outputs = module.forward_inference(
        {"obs": {"observations": observations, "action_mask": masks}}
    )
    actions = (
        outputs["actions"] if "actions" in outputs else outputs["action_dist_inputs"].argmax(1)
    )
    return actions.tolist()


def checksum(module):
    return sum(weights.double().abs().sum().item() for weights in module.encoder.parameters())


def restore(checkpoint):
    folder = checkpoint / "learner_group/learner/rl_module/default_policy"
    module = RLModule.from_checkpoint(folder, connectors=False)  # as the Algorithm holds it
    algorithm = Algorithm.from_checkpoint(str(checkpoint))
    found = {"module": behaviour(module), "algorithm": behaviour(algorithm.get_module())}
    found["iteration"] = algorithm.train()["training_iteration"]
    algorithm.stop()
    return found


def fresh_checksum():
    from tests.plugin.stock.configs import Trainer, ppo

    trainer = Trainer(ppo())
    trainer.train()
    return checksum(trainer.module)


if __name__ == "__main__":
    address, *checkpoints = sys.argv[1:]
    ray.init(address=address)
    restored = [restore(Path(checkpoint)) for checkpoint in checkpoints]
    print(json.dumps({"restored": restored, "checksum": fresh_checksum()}))
