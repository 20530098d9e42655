"""What an RLlib user overrides takes effect on the array path, or is refused by name."""

import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module import RLModuleSpec

from rllib_masked_trading import (
    MaskedDQNConfig,
    MaskedDQNModule,
    MaskedPPOConfig,
    MaskedPPOModule,
    UserError,
)
from rllib_masked_trading.plugin.rllib import algorithms
from rllib_masked_trading.plugin.rllib.learner import ArrayLearner
from rllib_masked_trading.plugin.rllib.modules import ArrayPolicyModule, ArrayQModule
from rllib_masked_trading.plugin.rllib.runner import ArrayEnvRunner
from tests.plugin.arrays import built, recorded, small

LOGITS = "action_dist_inputs"
FORWARD = [
    f"{prefix}forward_{use}"
    for prefix in ("", "_")
    for use in ("inference", "exploration", "train")
]
LEARNING = [
    "compute_loss_for_module",
    "compute_losses",
    "compute_gradients",
    "postprocess_gradients",
    "postprocess_gradients_for_module",
    "apply_gradients",
    "configure_optimizers_for_module",
    "before_gradient_based_update",
    "after_gradient_based_update",
    "update",
]


def with_class(config, kind):
    if issubclass(kind, ArrayLearner):
        return config.learners(learner_class=kind)
    if issubclass(kind, ArrayEnvRunner):
        return config.env_runners(env_runner_cls=kind)
    return config.rl_module(rl_module_spec=RLModuleSpec(kind))


def overriding(base, name):
    return type("Mine", (base,), {name: lambda *a, **k: getattr(base, name)(*a, **k)})


@pytest.mark.parametrize(
    ("kind", "base", "names"),
    [
        (MaskedPPOConfig, ArrayLearner, LEARNING),
        (MaskedPPOConfig, ArrayEnvRunner, ["sample"]),
        (
            MaskedPPOConfig,
            ArrayPolicyModule,
            [*FORWARD, "_forward", "compute_values", "raw_logits"],
        ),
        (MaskedPPOConfig, MaskedPPOModule, ["get_exploration_action_dist_cls"]),
        (MaskedDQNConfig, ArrayQModule, [*FORWARD, "raw_q_values"]),
        (MaskedDQNConfig, MaskedDQNModule, [*FORWARD, "compute_q_values", "forward_target"]),
    ],
)
def test_a_method_that_would_be_passed_by_is_refused_by_name(kind, base, names):
    for name in names:
        with pytest.raises(UserError, match=f"Mine overrides {name}, which {kind.__name__}"):
            with_class(small(kind), overriding(base, name)).build_algo()


class Picks(MaskedPPOModule):
    def _forward_inference(self, batch, **kwargs):
        return {"actions": self._forward(batch)[LOGITS].argmin(-1)}


def test_actions_that_a_module_picks_itself_are_refused():
    with pytest.raises(UserError, match=r"Picks\.forward_inference returns actions"):
        with_class(small(MaskedPPOConfig), Picks).build_algo()


def leaning(outputs, slope):
    return outputs | {LOGITS: outputs[LOGITS] + slope * torch.arange(5.0)}


class Leans(MaskedPPOModule):
    """It explores with the last legal action, infers the first, and learns nothing."""

    def forward_exploration(self, batch, **kwargs):
        return leaning(super().forward_exploration(batch, **kwargs), 30)

    def _forward_inference(self, batch, **kwargs):
        return leaning(super()._forward_inference(batch, **kwargs), -30)

    def _forward_train(self, batch, **kwargs):
        outputs = leaning(super()._forward_train(batch, **kwargs), 30)
        outputs[LOGITS].register_hook(torch.zeros_like)
        return outputs


def test_each_forward_method_of_a_policy_module_takes_effect(ray_cluster):
    with built(with_class(small(MaskedPPOConfig), Leans).training(input_decay=0)) as algorithm:
        rounds, before = recorded(algorithm), algorithm.get_weights()["default_policy"]
        before = {name: array.copy() for name, array in before.items()}
        algorithm.train()
        after = algorithm.get_weights()["default_policy"]
        (greedy,) = algorithm.env_runner.sample(explore=False)
    explored = rounds[0][0][0].numpy()
    for rollout, wanted in (
        (explored, 4 - explored.mask[:-1, :, ::-1].argmax(-1)),
        (greedy, greedy.mask[:-1].argmax(-1)),
    ):
        taken = rollout.action >= 0
        assert (rollout.action == wanted)[taken].all() and taken.sum() > 50
    changed = {name.partition(".")[0] for name in after if (after[name] != before[name]).any()}
    assert changed == {"encoder", "vf"}  # the critic's parts


def test_a_checkpoint_that_holds_such_a_class_still_loads(ray_cluster, tmp_path, monkeypatch):
    config = with_class(small(MaskedPPOConfig), overriding(ArrayLearner, "compute_gradients"))
    with monkeypatch.context() as released:
        released.setattr(algorithms, "refuse_bypassed_overrides", lambda _: None)
        with built(config) as algorithm:
            algorithm.save_to_path(tmp_path)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    restored.stop()
    assert restored.config.learner_class.__name__ == "Mine"
