import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn import functional

from rllib_masked_trading.envs.gym_source import GymSource, vectorise
from rllib_masked_trading.errors import NonFiniteError
from rllib_masked_trading.learning.dqn.loss import project, scalar_loss
from rllib_masked_trading.learning.dqn.transitions import Transitions
from rllib_masked_trading.learning.guidance import Q_WEIGHT, TEMPERATURE
from rllib_masked_trading.learning.optimizer import epsilon
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.market.settings import RewardSettings
from rllib_masked_trading.networks import devices
from rllib_masked_trading.networks.heads import q_head
from tests.learning.helpers import logged_collector, make_trainer, run, seed

P = [0.1, 0.2, 0.4, 0.2, 0.1]
SWITCHES = list(itertools.product([False, True], [False, True], [1, 11]))


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [
        (0.5, 0.9, [0.03, 0.15, 0.32, 0.32, 0.18]),
        (0, 1, P),
        (1, 0, [0, 0, 0, 1, 0]),
        (5, 0.9, [0, 0, 0, 0, 1]),
    ],
)
def test_the_c51_projection(reward, discount, expected):
    reward, discount, support = (
        torch.tensor([reward]),
        torch.tensor([discount]),
        torch.arange(-2.0, 3),
    )
    projected = project(torch.tensor([P]).T, reward, discount, support)
    assert projected[:, 0].tolist() == approx(expected, abs=1e-6)


def test_the_projection_stays_on_a_support_that_floats_cannot_space_evenly():
    support = torch.linspace(-0.3, 0.3, 11)
    projected = project(torch.full((11, 1), 1 / 11), torch.ones(1), torch.ones(1), support)
    assert projected[-1].item() == approx(1)


def test_the_dueling_mean_is_over_legal_actions():
    output, mask = torch.tensor([[1.0], [1e9], [3], [10]]), torch.tensor([[True], [False], [True]])
    assert q_head(output, mask, dueling=True)[[0, 2], 0, 0].tolist() == [9, 11]


@pytest.mark.parametrize(
    ("huber", "cap", "loss", "slope"),
    [(True, None, 3.5, 1), (False, None, 8, 4), (False, 2, 2, 2), (True, 2, 1.5, 1)],
)
def test_the_scalar_losses_and_the_cap(huber, cap, loss, slope):
    result = scalar_loss(torch.tensor([5.0]), torch.ones(1), torch.tensor([0.5]), huber, cap)
    assert (result.loss.item(), result.d_taken.item()) == (loss / 2, slope / 2)
    assert result.td_error.item() == (cap or 4)


def random_batch(rows=40, guided=False):
    """Action 0 is never legal, and action 1 always."""
    torch.manual_seed(0)
    masks = torch.rand(2, rows, 4) < 0.6
    masks[..., 0], masks[..., 1] = False, True
    action = torch.multinomial(masks[0].float(), 1)[:, 0]
    discount = 0.9 ** torch.randint(1, 4, (rows,)) * (torch.rand(rows) < 0.8)  # of 1 to 3 steps
    x, reward = torch.randn(2, rows, 3), 2 * torch.randn(rows)
    guide = torch.randn(rows, 4).masked_fill(~masks[0], -1e9).softmax(1)[:, : 4 * guided]
    return Transitions(x[0], masks[0], action, reward, discount, x[1], masks[1], reward, guide)


@torch.no_grad()
def step(trainer, batch, weight):
    arrays = Transitions._make(column.numpy() for column in batch)
    return torch.from_numpy(trainer.gradient_step(arrays, weight.numpy()))


def plain_head(network, flat, x, mask):
    """`[B, A, atoms]`, row by row."""
    output = network.actor.of(flat, x).T
    output = output.reshape(len(x), -1, network.atoms)
    if not network.dueling:
        return output
    rows = [o[:-1] - o[:-1][m].mean(0) + o[-1] for o, m in zip(output, mask, strict=True)]
    return torch.stack(rows)


@pytest.mark.slow
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize(("double", "dueling", "atoms"), SWITCHES)
def test_the_written_out_gradient_equals_autograds(double, dueling, atoms, noisy, either_code):
    switches = {"double": double, "dueling": dueling, "atoms": atoms, "noisy": noisy}
    trainer = make_trainer(name="dqn", scrambled=True, grad_clip=None, **switches)
    network, batch, weight = trainer.network, random_batch(guided=double), torch.rand(40)
    leaf, target = network.weights.detach().clone().requires_grad_(), network.target.clone()
    td_errors = step(trainer, batch, weight)
    torch.testing.assert_close(network.target, 0.99 * target + 0.01 * network.weights.data)
    online = leaf
    if noisy:
        online = leaf.chunk(2)[0] + leaf.chunk(2)[1] * trainer._noisy[0].noise
        target = target.chunk(2)[0] + target.chunk(2)[1] * trainer._noisy[1].noise

    def mean(head):
        return head[..., 0] if atoms == 1 else head.softmax(-1) @ network.support

    rows, after = torch.arange(40), (batch.next_observation, batch.next_mask)
    chooser = mean(plain_head(network, online if double else target, *after))
    best = chooser.masked_fill(~batch.next_mask, -1e9).argmax(1)
    following = plain_head(network, target, *after)[rows, best]
    taken = plain_head(network, online, batch.observation, batch.mask)[rows, batch.action]
    if atoms == 1:
        goal = batch.reward + batch.discount * following[:, 0]
        loss = functional.huber_loss(taken[:, 0], goal, reduction="none")
    else:
        p = project(following.softmax(1).T, batch.reward, batch.discount, network.support).T
        goal, loss = p @ network.support, functional.cross_entropy(taken, p, reduction="none")
    pull = 0
    if double and atoms == 1:
        values = mean(plain_head(network, online, batch.observation, batch.mask))
        logits = (values / TEMPERATURE).masked_fill(~batch.mask, -1e9)
        pull = (
            Q_WEIGHT * TEMPERATURE * functional.cross_entropy(logits, batch.guide, reduction="none")
        )
    (weight * (loss + pull)).mean().backward()
    torch.testing.assert_close(trainer.adam.gradient, leaf.grad)
    torch.testing.assert_close(td_errors, mean(taken).detach() - goal)
    assert trainer._drain()["q_loss"] == approx((weight * loss).mean().item(), 1e-5)


@pytest.mark.parametrize(("double", "dueling", "atoms"), SWITCHES)
def test_a_huge_q_on_an_illegal_action_changes_no_target(double, dueling, atoms, either_code):
    def td_errors(decoy):
        switches = {"double": double, "dueling": dueling, "atoms": atoms}
        trainer = make_trainer(name="dqn", scrambled=True, **switches)
        for flat in (trainer.network.weights.data, trainer.network.target):
            trainer.network.actor.layers(flat)[-1].bias[atoms - 1] += decoy  # action 0's top atom
        return step(trainer, random_batch(), torch.ones(40))

    assert torch.equal(td_errors(1e6), td_errors(0))


@pytest.mark.parametrize("loss", ["huber", "squared"])
def test_the_compiled_loss_caps_its_errors_as_torchs_does(loss, monkeypatch):
    def result():
        trainer = make_trainer(name="dqn", scrambled=True, loss=loss, td_cap=1.5, grad_clip=None)
        td_errors = step(trainer, random_batch(100), torch.linspace(0, 1, 100))
        return td_errors, trainer.adam.gradient, torch.tensor(list(trainer._drain().values()))

    compiled = result()
    monkeypatch.setattr(devices, "compiles", lambda tensor: False)
    torch.testing.assert_close(compiled, result())
    assert compiled[0].abs().max() == 1.5


class Detour(gym.Env):
    """From state 0, action 1 pays 1 and leads to state 3; action 2 leads to state 1, which pays 2.

    Action 0 pays 5, but is legal only in state 2, which neither leads to.
    """

    observation_space = gym.spaces.Discrete(4)
    action_space = gym.spaces.Discrete(3)

    def show(self):
        mask = [self.state == 2, self.state != 2, self.state == 0]
        return self.state, {"action_mask": np.array(mask, np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.choice([0, 2]))
        return self.show()

    def step(self, action):
        assert self.show()[1]["action_mask"][action]
        reward, ended = [float(action == 1), 2.0, 5.0, 0.0][self.state], self.state != 0
        self.state = 3 if action == 1 else 1
        observation, info = self.show()
        return observation, reward, ended, False, info


@pytest.mark.slowest
@pytest.mark.parametrize(
    "switches",
    [
        {"double": False, "replay": "uniform", "loss": "squared"},
        {"double": False, "dueling": True, "replay": "rank", "td_cap": 3},
        {"double": True, "n_step": 2, "priority_decay": 0.5, "priority_decay_after": 20},
        {"dueling": True, "noisy": True, "n_step": 2, "atoms": 21},
    ],
)
def test_it_learns_the_values_of_a_small_masked_task(switches):
    schedule = {"warmup_steps": 300, "batch_size": 32, "replay_ratio": 8, "lr": 0.01, "tau": 0.1}
    trainer = make_trainer(4, 3, {"total_steps": 2400}, name="dqn", **schedule, **switches)
    source = GymSource(vectorise([Detour() for _ in range(8)]), seed(), True)
    run(trainer, Collector(source, trainer.network, 8, 4, seed()), 2400)
    q = trainer.network(torch.eye(4)[:1], torch.tensor([[False, True, True]])).output[0]
    assert q[1:].tolist() == approx([1, 0.9 * 2], abs=0.25)


def test_the_schedules_of_epsilon_and_beta():
    settings = AlgorithmSettings(warmup_steps=10, epsilon_steps=100, epsilon_end=0.2)
    assert [epsilon(settings, steps) for steps in (9, 50, 500)] == approx([1, 0.6, 0.2])
    noisy = settings.model_copy(update={"noisy": True})
    assert [epsilon(noisy, steps) for steps in (9, 10)] == [1, 0]
    trainer = make_trainer(plan={"total_steps": 120}, name="dqn", warmup_steps=60, batch_size=12)
    history = run(trainer, logged_collector(trainer.network)[0], 180)
    assert [line["replay_beta"] for line in history] == approx([0.4, 0.55, 0.7, 0.85, 1, 1])
    assert ["q_loss" in line for line in history] == [False] + [True] * 5
    assert trainer.adam.steps == 5 * 30 * 4 / 12


def test_each_step_writes_its_td_errors_back_as_priorities():
    trainer = make_trainer(name="dqn", warmup_steps=0, batch_size=30, replay_ratio=1, gamma=0)
    trainer.network.weights.data.zero_()  # so that each TD error is the row's reward
    run(trainer, logged_collector(trainer.network)[0], 30)
    assert trainer.replay.priorities.values[:30] == approx(trainer.replay.columns.reward[:30])


def test_a_nan_reward_never_reaches_replay():
    trainer = make_trainer(name="dqn")
    rollout, _ = logged_collector(trainer.network)[0].collect(1)
    rollout.reward[2, 3] = np.nan
    with pytest.raises(NonFiniteError, match="a reward"):
        trainer.update([rollout], 30)
    assert len(trainer.replay) == 0


def test_noise_changes_the_choice_when_exploring_and_never_when_greedy():
    network = make_trainer(name="dqn", noisy=True).network

    def actions(chance, number):
        collector, _ = logged_collector(network, 20)
        collector.generator.manual_seed(number)
        return collector.collect(chance)[0].action.tolist()

    assert actions(0, 1) != actions(0, 2)
    assert actions(None, 1) == actions(None, 2)


def test_a_narrow_support_is_warned_of():
    trainer = make_trainer(name="dqn", atoms=11, warmup_steps=0, batch_size=1, replay_ratio=20)
    with pytest.warns(UserWarning, match="too narrow"):
        (metrics,) = run(trainer, logged_collector(trainer.network)[0], 30)  # rewards exceed 10
    assert metrics["edge_mass"] > 0.5


def test_a_moving_support_follows_the_clamp_into_the_saved_policy():
    plan = {"reward": RewardSettings(clamp=True)}
    trainer = make_trainer(plan=plan, name="dqn", atoms=3, moving_support=True, support_scale=4)
    run(trainer, logged_collector(trainer.network)[0], 30)  # 5 steps with a loss bound of 3
    low = -4 * (3 - 2 * 0.999**5)
    assert trainer.network.tensors()["support"] == approx([low, (low + 4) / 2, 4], abs=1e-5)
