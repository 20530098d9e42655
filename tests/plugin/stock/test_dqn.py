"""Wrong masking still gives legal actions, so these tests read DQN's targets."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_masked_trading import add_masking
from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.masking.spaces import masked_space
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from tests.plugin.stock.configs import Trainer, dqn, make_runner, stock_dqn

HUGE = 1e6


def fix_outputs(head, values):
    """Make a head give `values` for every input."""
    weight, bias = list(head.parameters())[-2:]
    weight.data.zero_()
    bias.data.copy_(torch.as_tensor(values, dtype=torch.float32).flatten())


def module_with(q_values, **model):
    actions = spaces.Discrete(len(q_values))
    module = MaskedDQNModule(
        observation_space=masked_space(spaces.Box(-1, 1, (3,)), actions),
        action_space=actions,
        model_config={"dueling": False, **model},
    )
    fix_outputs(module.af, q_values)
    return module


def batch_of(mask, rows=1):
    masks = torch.tensor([mask] * rows)
    return {"obs": {"observations": torch.zeros(rows, 3), "action_mask": masks}}


def test_the_greedy_choice_is_the_best_legal_action():
    module, batch = module_with([HUGE, -3, -1, -2], epsilon=0), batch_of([0, 1, 1, 1], 50)
    assert set(module.forward_inference(batch)["actions"].tolist()) == {2}
    assert set(module.forward_exploration(batch, t=0)["actions"].tolist()) == {2}


def test_the_epsilon_draw_is_uniform_over_legal_actions():
    torch.manual_seed(0)
    # Stock RLlib would never draw action 1, whose Q-value is exactly 0.
    module = module_with([HUGE, 0, 5, HUGE, -1], epsilon=[[0, 1.0], [100, 0.3]])
    for t, expected in [(0, [0, 1 / 3, 1 / 3, 0, 1 / 3]), (100, [0, 0.1, 0.8, 0, 0.1])]:
        actions = module.forward_exploration(batch_of([0, 1, 1, 0, 1], 6000), t=t)["actions"]
        shares = actions.bincount(minlength=5) / 6000
        assert shares.tolist() == pytest.approx(expected, abs=0.02)
        assert shares[0] == shares[3] == 0


def test_the_dueling_mean_is_over_legal_actions():
    module = module_with([1, HUGE, 5], dueling=True)
    fix_outputs(module.vf, [10])
    module.make_target_networks()
    for forward in (module.compute_q_values, module.forward_target):
        # 10 + advantage - mean(1, 5)
        assert forward(batch_of([1, 0, 1]))["qf_preds"].tolist() == [[8, -np.inf, 12]]


def td_error(online, target, masks, *, end=None, **training):
    """The learner's error on one stored path: action 0 and reward 1 at each step, gamma 1/2."""
    training = {"dueling": False, "gamma": 0.5, "n_step": len(masks) - 1, **training}
    trainer = Trainer(dqn(actions=spaces.Discrete(3)).training(**training))
    fix_outputs(trainer.module.af, online)
    fix_outputs(trainer.module._target_af, target)
    if training["dueling"]:
        fix_outputs(trainer.module.vf, [0])
        fix_outputs(trainer.module._target_vf, [4])
    episode = SingleAgentEpisode(
        observations=[
            {"observations": np.zeros(3, np.float32), "action_mask": np.array(mask, np.int8)}
            for mask in masks
        ],
        actions=[0] * training["n_step"],
        rewards=[1.0] * training["n_step"],
        terminated=end == "terminated",
        truncated=end == "truncated",
        len_lookback_buffer=0,
    )
    trainer.buffer.add([episode.to_numpy()])
    errors = np.concatenate(trainer.update(trainer.replay(rows=2))["td_error"])
    assert errors[0] == errors[1]
    return errors[0]


# Action 1 is illegal in the state that the target is taken from, and legal before it.
ONE_STEP = [[1, 1, 0], [1, 0, 1]]
THREE_STEPS = [[1, 1, 0], [1, 1, 0], [1, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("masks", "training", "target"),
    [
        (ONE_STEP, {"double_q": False}, 1 + 8 / 2),
        (ONE_STEP, {"double_q": True}, 1 + 2 / 2),  # the online network picks action 2
        (THREE_STEPS, {"double_q": False}, 1 + 1 / 2 + 1 / 4 + 8 / 8),
        (THREE_STEPS, {"double_q": True}, 1 + 1 / 2 + 1 / 4 + 2 / 8),
    ],
    ids=["plain", "double", "n-step", "double n-step"],
)
def test_a_huge_illegal_q_changes_no_target(masks, training, target):
    assert td_error([0, HUGE, 1], [8, HUGE, 2], masks, **training) == target


def test_a_huge_illegal_advantage_changes_no_dueling_target():
    masks = [[1, 0, 0], [1, 0, 1]]
    error = td_error([0, HUGE, 1], [8, HUGE, 2], masks, dueling=True, double_q=False)
    assert error == 1 + (4 + 8 - (8 + 2) / 2) / 2


@pytest.mark.parametrize("end", ["terminated", "truncated"])
@pytest.mark.parametrize("dueling", [False, True])
def test_a_last_state_with_an_empty_mask_is_worth_0(end, dueling):
    masks = [[1, 0, 0], [0, 0, 0]]
    assert td_error([0, HUGE, 1], [8, HUGE, 2], masks, end=end, dueling=dueling) == 1


C51 = {"num_atoms": 5, "v_min": -2.0, "v_max": 2.0}
TAKEN = np.log([0.4, 0.25, 0.2, 0.1, 0.05])  # the online distribution of the action taken
LOW, HIGH, TOP = (np.eye(5)[atom] * 100 for atom in (0, 3, 4))  # logits of -2, 1 and 2


@pytest.mark.parametrize("dueling", [False, True], ids=["", "dueling"])
@pytest.mark.parametrize("double", [False, True], ids=["plain", "double"])
def test_the_best_illegal_distribution_changes_no_target(double, dueling):
    # Action 2, the best legal one, is worth 1: the target 1 + 1/2 lies between atoms 3 and 4.
    error = td_error(
        [TAKEN, TOP, HIGH], [LOW, TOP, HIGH], ONE_STEP, double_q=double, dueling=dueling, **C51
    )
    assert error == pytest.approx(-(TAKEN[3] + TAKEN[4]) / 2)


@pytest.mark.parametrize(("low", "high", "atoms"), [(-1, 1, 62), (-0.3, 0.3, 11), (-7.3, 1.2, 5)])
def test_a_target_at_the_top_of_any_support_lies_on_the_last_atom(low, high, atoms):
    taken, top = np.linspace(0, 1, atoms), np.eye(atoms)[-1] * 100
    support = {"num_atoms": atoms, "v_min": low, "v_max": high}
    error = td_error([taken, top, top], [top, top, top], ONE_STEP, **support)
    assert error == pytest.approx(np.log(np.exp(taken).sum()) - taken[-1], rel=1e-5)


def test_a_target_inside_such_a_support_is_shared_between_its_two_atoms():
    taken, bottom = np.linspace(0, 9, 62), np.eye(62)[0] * 100
    support = {"num_atoms": 62, "v_min": -1, "v_max": 1}
    error = td_error([taken, bottom, bottom], [bottom] * 3, ONE_STEP, **support)
    at_target = np.interp(1 - 1 / 2, np.linspace(-1, 1, 62), taken)
    assert error == pytest.approx(np.log(np.exp(taken).sum()) - at_target, rel=1e-5)


class OwnLearner(DQNTorchLearner):
    pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"noisy": True}, "noisy=False"),
        ({"num_atoms": 5, "v_min": 1, "v_max": 1}, "v_min below v_max"),
        ({"num_atoms": 62, "v_min": -1, "v_max": 1, "_learner_class": OwnLearner}, "Derive Own"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_and_after_add_masking(settings, cause):
    with pytest.raises(MaskError, match=cause):
        add_masking(stock_dqn().update_from_dict(settings))
    with pytest.raises(MaskError, match=cause):
        make_runner(dqn().update_from_dict(settings))


def test_the_config_of_a_stored_checkpoint_may_say_noisy():
    stored = dqn().training(noisy=True).learners(learner_class=OwnLearner)
    stored.learner_config_dict.clear()
    assert make_runner(stored).module


def test_a_distribution_with_an_empty_mask_is_worth_0():
    masks = [[1, 0, 0], [0, 0, 0]]
    error = td_error([TAKEN, TOP, TOP], [TOP, TOP, TOP], masks, end="truncated", **C51)
    assert error == pytest.approx(-TAKEN[3])


@pytest.mark.parametrize("dueling", [False, True], ids=["", "dueling"])
@pytest.mark.parametrize("double", [False, True], ids=["plain", "double"])
def test_it_learns_to_take_the_best_legal_action(double, dueling):
    config = dqn(legal=3, inner=spaces.Discrete(1)).training(
        double_q=double, dueling=dueling, lr=0.02, gamma=0.3, target_network_update_freq=64
    )
    trainer = Trainer(config)
    trainer.train(rounds=6, updates=8)
    trainer.sample(steps=1)
    for episode in trainer.runner.sample(num_timesteps=60, explore=False):
        masks = episode.get_observations()["action_mask"][:-1]
        assert episode.get_actions().tolist() == [np.flatnonzero(mask)[-1] for mask in masks]


def test_what_dqn_cannot_do_is_refused():
    with pytest.raises(MaskError, match="Use PPO for MultiDiscrete"):
        Trainer(dqn(actions=spaces.MultiDiscrete([3, 4])))
    with pytest.raises(MaskError, match="no LSTM"):
        Trainer(dqn(model={"use_lstm": True}))
