import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.distributions import Categorical, kl_divergence

from rllib_masked_trading.errors import NonFiniteError, UserError
from rllib_masked_trading.learning.dqn.replay_buffer import Replay
from rllib_masked_trading.learning.on_policy.loss import PolicyBatch, policy_loss, policy_metrics
from rllib_masked_trading.learning.on_policy.trainer import Rows
from rllib_masked_trading.learning.optimizer import Adam, lr_share, shrink_inputs
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.market.settings import RewardSettings
from rllib_masked_trading.networks import devices, perceptron
from rllib_masked_trading.networks.fused.products import VECTORS
from rllib_masked_trading.networks.tower import Inputs
from tests.learning.helpers import logged_collector, make_trainer, market_collector, market_of, run


def column(*values):
    return torch.tensor(values).unsqueeze(1)


def one_row(logits, mask, action=0, old=None, advantage=1.0):
    logits, mask = column(*logits).float(), column(*mask).bool()
    old = logits if old is None else column(*old)
    old_log_p = old.masked_fill(~mask, -math.inf).log_softmax(0)
    return logits, PolicyBatch(mask, torch.tensor([action]), old_log_p, torch.tensor([advantage]))


@pytest.mark.parametrize("clip", [0.2, None])
def test_the_gradient_and_entropy_are_over_legal_actions(clip):
    loss = policy_loss(*one_row([1, 1, 1e30, 1], [1, 1, 0, 1]), clip, 0, 0)
    assert (-loss.d_logits[:, 0]).tolist() == approx([2 / 3, -1 / 3, 0, -1 / 3])
    assert loss.d_logits[2] == 0
    assert loss.entropy.item() == approx(math.log(3))


def test_with_one_legal_action_the_ratio_is_1_and_nothing_is_learned():
    logits, batch = one_row([5, -7, 9], [0, 1, 0], action=1, old=[-3.0, 2.0, 0.0])
    loss = policy_loss(logits, batch, 0.2, 1e4, 1)
    assert (loss.ratio.item(), loss.entropy.item()) == (1, 0)
    assert policy_metrics(loss, batch, 0.2)["kl"] == 0
    assert not loss.d_logits.any()


def test_kl_is_finite_where_a_probability_underflows():
    old = [-84.742, -7.2213, -0.00073, -51.313, -103.49]
    logits, batch = one_row([-86.197, -5.939, -0.00264, -53.358, -105.7], [1] * 5, 2, old)
    loss = policy_loss(logits, batch, 0.2, 0.01, 1)
    assert policy_metrics(loss, batch, 0.2)["kl"].item() == approx(0.00097, abs=2e-5)
    assert loss.d_logits.isfinite().all()


@pytest.mark.parametrize("legal", [0, 0.2, 0.6, 1])  # with 0, each move is forced
@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("name", ["ppo", "a2c"])
@pytest.mark.parametrize("fused", [True, False])  # the towers; the loss may be compiled either way
def test_the_written_out_gradient_equals_autograds(
    name, activation, legal, fused, either_code, monkeypatch
):
    monkeypatch.setattr(perceptron, "MAX_FUSED_WEIGHTS", 10**6 * fused)
    coefficients = {"entropy_coeff": 0.3, "kl_coeff": 0.7, "vf_loss_coeff": 0.4}
    trainer = make_trainer(
        name=name, activation=activation, scrambled=True, grad_clip=None, **coefficients
    )
    torch.manual_seed(0)
    x, advantage, target = torch.randn(50, 3), torch.randn(50), torch.randn(50)
    mask = (torch.rand(50, 4) < legal).index_fill(1, torch.tensor([1]), True)
    old = Categorical(logits=torch.randn(50, 4).masked_fill(~mask, -1e9))
    action = old.sample()

    new = Categorical(logits=trainer.network(x).output.masked_fill(~mask, -1e9))
    loss = 0.4 * (trainer.network.values(x).output - target) ** 2 - 0.3 * new.entropy()
    if name == "ppo":
        ratio = (new.log_prob(action) - old.log_prob(action)).exp()
        loss -= torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        loss += 0.7 * (old.probs * (old.logits - new.logits)).sum(1)
    else:
        loss -= advantage * new.log_prob(action)
    guide = torch.randn(50, 4).masked_fill(~mask, -1e9).softmax(1)[:, : 4 * (activation == "relu")]
    pull = -(guide * new.logits[:, : guide.shape[1]]).sum(1)
    (expected,) = torch.autograd.grad((loss + pull).mean(), trainer.network.weights)

    log_p = old.logits.masked_fill(~mask, -math.inf)
    with torch.no_grad():
        rows = Rows(x, mask, action, log_p, advantage, guide, target, target)
        trainer.step_on(rows, None, torch.randperm(50))
    torch.testing.assert_close(trainer.adam.gradient, expected)
    metrics = trainer._drain()
    assert metrics["entropy"] == approx(new.entropy().mean().item())
    if name == "ppo":
        assert metrics["kl"] == approx(kl_divergence(old, new).mean().item(), 1e-5)
        assert metrics["clip_fraction"] == approx(((ratio - 1).abs() > 0.2).float().mean().item())
    terms = metrics["policy_loss"] + 0.4 * metrics["value_loss"] - 0.3 * metrics["entropy"]
    assert terms + 0.7 * metrics.get("kl", 0) == approx(loss.mean().item(), 1e-5)


def test_the_compiled_loss_ignores_illegal_logits_and_stays_finite_where_p_underflows():
    def step(decoy):
        trainer = make_trainer(kl_coeff=1, grad_clip=None)
        trainer.network.weights.data.zero_()
        bias = trainer.network.actor.layers(trainer.network.weights.data)[-1].bias
        bias.copy_(torch.tensor([decoy, -200, 0, 1]))
        mask, log_p = torch.tensor([[0, 1, 1, 1]]).bool(), torch.tensor([[-math.inf, -150, -1, -1]])
        one = torch.ones(1)
        rows = Rows(torch.ones(1, 3), mask, torch.tensor([2]), log_p, one, log_p[:, :0], one, one)
        trainer.step_on(rows, None, None)
        return trainer.network.actor.layers(trainer.adam.gradient)[-1].bias, trainer._drain()["kl"]

    (gradient, kl), (same, _) = step(3e38), step(-3e38)
    assert torch.equal(gradient, same) and gradient[0] == 0 and gradient[2] != 0
    assert kl == approx(math.exp(-1) * (2 * math.log(1 + math.e) - 3), 1e-5)


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_an_all_legal_mask_trains_bit_for_bit_like_no_mask(name, monkeypatch, torch_code):
    trainers = [make_trainer(name=name, warmup_steps=0, batch_size=8) for _ in range(2)]
    rollout, _ = logged_collector(trainers[0].network)[0].collect(1)
    legal = {key: torch.ones_like(getattr(rollout, key)) for key in ("mask", "final_mask")}
    rollout = replace(rollout, **legal, log_p=torch.full_like(rollout.log_p, math.log(0.25)))
    for trainer in trainers:  # on a GPU, replay has its own uses for `torch.where`
        trainer.replay = Replay(30, trainer.settings, trainer.seed)
    before = trainers[0].network.weights.clone()
    trainers[0].update([rollout], 30)
    # Every use of a mask is a `torch.where`. Take them all away.
    monkeypatch.setattr(torch, "where", lambda mask, legal, illegal: legal.clone())
    trainers[1].update([rollout], 30)
    assert torch.equal(trainers[0].network.weights, trainers[1].network.weights)
    assert not torch.equal(trainers[0].network.weights, before)


@torch.no_grad()
def test_the_ratio_is_1_for_every_row_before_the_first_step():
    trainer = make_trainer(scrambled=True, forecaster={"enabled": True})
    rows = trainer.rows(logged_collector(trainer.network, 30)[0].collect(0)[0])
    batch = PolicyBatch(rows.mask.T, rows.action, rows.log_p.T, rows.advantage)
    loss = policy_loss(trainer.network(rows.features[:, :-1]).output.T, batch, 0.2, 0, 0)
    assert loss.ratio.tolist() == approx([1] * 180, abs=1e-5)


def test_in_bfloat16_too_the_ratio_is_1_and_the_module_stays_in_float32():
    market = market_of("planted")
    trainer = make_trainer(
        market.observation_size, 5, scrambled=True, hidden=[64, 64], epochs=1, clip_param=1e-5
    )
    network, rows = trainer.network, torch.randn(9, market.observation_size)
    exact = network(rows).output
    network.train_in_bfloat16()
    trainer = type(trainer)(network, trainer.plan)
    rounded = network.actor.forward(Inputs(rows)).output.T
    assert torch.equal(network(rows).output, exact)
    assert torch.allclose(rounded, exact, atol=1e-4) != VECTORS.pairs
    (metrics,) = run(trainer, market_collector(market, network, 37, 20), 1)
    assert trainer.adam.steps == 1 and metrics["clip_fraction"] == 0


@torch.no_grad()
def test_truncation_bootstraps_from_the_final_observation_and_termination_does_not(either_code):
    trainer = make_trainer(scrambled=True, gamma=0.9, gae_lambda=0.5)
    collector, envs = logged_collector(trainer.network, 12)
    advantages = trainer.rows(collector.collect(0)[0]).advantage.view(12, 6)

    def value(state):
        return trainer.network.values(torch.tensor([state])).output.item()

    for index, env in enumerate(envs):
        later, expected = 0, []
        for state, _, _, reward, terminated, truncated, after, _ in reversed(env.log):
            later = 0 if terminated or truncated else later
            later = reward + 0.9 * value(after) * (not terminated) - value(state) + 0.45 * later
            expected.insert(0, later)
        assert advantages[:, index].tolist() == approx(expected, 1e-5)


@torch.no_grad()
def test_shards_hold_every_row_once_with_its_own_advantage():
    trainer = make_trainer(scrambled=True)
    rollout, _ = logged_collector(trainer.network, 12)[0].collect(0)
    whole = trainer.rows(rollout).advantage.view(12, 6)
    for rank in range(4):
        part = trainer.rows(rollout.shard(rank, 4)).advantage
        torch.testing.assert_close(part, whole[:, rank::4].flatten())


@pytest.mark.parametrize("name", ["ppo", "a2c", "dqn"])
def test_a_non_finite_loss_stops_training_at_the_last_good_weights(name):
    trainer = make_trainer(name=name, warmup_steps=0, batch_size=30)
    rollout, _ = logged_collector(trainer.network)[0].collect(0)
    before = trainer.network.tensors()
    rollout.reward[2, 3] = math.nan
    with pytest.raises(NonFiniteError, match=r"step 30 because .*loss"):
        trainer.update([rollout], 30)
    assert all((array == before[key]).all() for key, array in trainer.network.tensors().items())


@pytest.mark.parametrize("network", ["mlp", "gru"])
@pytest.mark.parametrize(
    "settings",
    [{"name": "ppo"}, {"name": "dqn"}, {"name": "dqn", "replay": "rank", "noisy": True}],
    ids=["ppo", "dqn", "rank"],
)
def test_all_that_a_diverging_update_changed_is_taken_back(settings, network):
    plan = {"reward": RewardSettings(clamp=True)}
    schedule = {"lr": [[0, 1e-3], [60, 1e-3], [61, 1e30]], "warmup_steps": 0, "batch_size": 7}
    more = {"network": network, "forecaster": {"enabled": True}}
    trainer = make_trainer(plan=plan, **settings, **schedule, **more)
    collector, _ = logged_collector(trainer.network)
    run(trainer, collector, 60)
    before = trainer.get_state()
    with pytest.raises(NonFiniteError):
        trainer.update([collector.collect(0)[0]], 90)
    after = trainer.get_state()
    for part in before.keys() - {"random", "replay"}:
        np.testing.assert_equal(after[part], before[part], err_msg=part)
    if "replay" in before:
        held = before["replay"]["priorities"]["values"]
        np.testing.assert_equal(after["replay"]["priorities"]["values"][:60], held)
    assert math.isfinite(trainer.update([collector.collect(0)[0]], 60)["weight_norm"])


@pytest.mark.slowest
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_compiled_loss_takes_the_same_step(name, monkeypatch):
    # This backend traces the loss as the default one does, and needs no C++ compiler.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    trainers = [
        make_trainer(name=name, compile=on, warmup_steps=0, batch_size=8) for on in (False, True)
    ]
    rollout, _ = logged_collector(trainers[0].network)[0].collect(1)
    for trainer in trainers:
        trainer.update([rollout], rollout.steps)
    assert trainers[1].adam.steps > 0
    torch.testing.assert_close(*(trainer.network.weights for trainer in trainers))


def test_adam_equals_torchs(either_code):
    torch.manual_seed(0)
    theirs = torch.randn(20, requires_grad=True)
    ours, reference = Adam(theirs.detach().clone(), clip=2), torch.optim.Adam([theirs], 0.1)
    for scale in (0.1, 5, 0.01, 1):
        theirs.grad = scale * torch.randn(20)
        ours.gradient.copy_(theirs.grad)
        torch.nn.utils.clip_grad_norm_(theirs, 2)
        reference.step()
        ours.step(0.1)
    torch.testing.assert_close(ours.weights, theirs.detach())


def test_input_decay_shortens_each_inputs_weights_and_stops_at_zero(either_code):
    weight = torch.tensor([[3.0, -3.0], [0.5, 0.5], [0.0, 0.0]])
    for amount in (0, 1):
        shrink_inputs(weight.numpy() if devices.compiles(weight) else weight, amount)
    torch.testing.assert_close(weight, torch.tensor([[2.0, -2.0], [0, 0], [0, 0]]))


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3 * 0.8 + 0.2, 0.2]), ("cosine", [1, 0.8, 0.2])],
)
def test_learning_rate_schedules(schedule, shares):
    settings = AlgorithmSettings(lr_schedule=schedule, lr_final_share=0.2)
    assert [lr_share(settings, progress) for progress in (0, 1 / 3, 1)] == approx(shares)


def test_rllibs_schedule_sets_the_size_of_each_step():
    trainer = make_trainer(name="a2c", lr=[[0, 0.4], [60, 0.1], [90, 0]], scrambled=True)
    collector, before = logged_collector(trainer.network)[0], trainer.adam.weights.clone()
    assert trainer.update([collector.collect(0)[0]], 30)["lr"] == approx(0.25)
    # Adam's first step moves each weight by the learning rate.
    assert (trainer.adam.weights - before).abs().max().item() == approx(0.25, 1e-3)
    before = trainer.adam.weights.clone()
    assert trainer.update([collector.collect(0)[0]], 500)["lr"] == 0
    assert torch.equal(trainer.adam.weights, before)


def test_a_scheduled_entropy_bonus_is_the_number_that_it_has_reached():
    trainers = [make_trainer(entropy_coeff=each) for each in ([[0, 1], [60, 0]], 0.5, 1)]
    rollout, _ = logged_collector(trainers[0].network)[0].collect(0)
    for trainer in trainers:
        trainer.update([rollout], 30)
    scheduled, same, other = (trainer.adam.weights for trainer in trainers)
    assert torch.equal(scheduled, same) and not torch.equal(scheduled, other)


@pytest.mark.parametrize(
    "lr", [[], [[0, 1]], [[5, 1], [6, 1]], [[0, 1], [0, 2]], [[0, 0], [1, 0]], [0.1]]
)
def test_a_bad_schedule_is_refused(lr):
    with pytest.raises(UserError, match="lr"):
        AlgorithmSettings.parse({"lr": lr})


@pytest.mark.filterwarnings("error")
def test_a_schedule_is_written_as_it_was_read():
    settings = AlgorithmSettings.parse({"lr": [[0, "1e-3"], ["1e5", 0]]})  # as YAML reads it
    assert settings.model_dump(mode="json")["lr"] == [[0, 0.001], [100_000, 0]]
