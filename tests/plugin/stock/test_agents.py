"""Several agents, in this process. The games raise on an illegal action."""

import numpy as np
import pytest
import torch
import tree
from pettingzoo.classic.rps import rps
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module import RLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

from rllib_masked_trading import MaskedPPOModule, RandomLegalModule, add_masking, check_masked_env
from rllib_masked_trading.errors import MaskError
from tests.masking.envs import StrictEnv
from tests.masking.games import ACTIONS, Simultaneous, TurnBased
from tests.plugin.stock.configs import (
    Trainer,
    filter_statistics,
    make_runner,
    ppo,
    seated,
    stock_dqn,
    stock_ppo,
    stock_vtrace,
)


class Native(MultiAgentEnv):
    """The simultaneous game in RLlib's own interface."""

    def __init__(self, config):
        super().__init__()
        self.game = game = Simultaneous(config)
        self.log, self.agents, self.possible_agents = game.log, list(ACTIONS), list(ACTIONS)
        self.observation_spaces = {agent: game.observation_space(agent) for agent in ACTIONS}
        self.action_spaces = {agent: game.action_space(agent) for agent in ACTIONS}

    def reset(self, *, seed=None, options=None):
        return self.game.reset(seed)

    def step(self, actions):
        observations, rewards, left, truncated, infos = self.game.step(actions)
        return observations, rewards, left | {"__all__": not self.game.agents}, truncated, infos


GAMES = {
    "turns": (TurnBased, "observation"),
    "simultaneous": (Simultaneous, "info"),
    "wrapped turns": (lambda config: PettingZooEnv(TurnBased(config)), "info"),
    "wrapped simultaneous": (lambda c: ParallelPettingZooEnv(Simultaneous(c)), "observation"),
    "rllib": (Native, "observations"),
}


def stored(episodes):
    return [
        (agent, own.get_observations(t)["action_mask"].tolist(), own.get_actions(t), own.rewards[t])
        for episode in episodes
        for agent, own in episode.agent_episodes.items()
        for t in range(len(own))
    ]


def logged(runner):
    return [step for env in runner.env.envs for step in env.unwrapped.masked._game.env.log]


@pytest.mark.parametrize("game", GAMES)
def test_each_agents_stored_steps_are_the_games_own_log(game):
    env, where = GAMES[game]
    check_masked_env(env({"where": where}), steps=50)
    runner = make_runner(add_masking(seated(stock_ppo(env, where=where))))
    steps = stored(runner.sample(num_episodes=4, random_actions=True))
    for explore in (True, False) * 3:
        steps += stored(runner.sample(num_timesteps=15, explore=explore))
    waiting = logged(runner)
    for step in steps:
        waiting.remove(step)
    assert (
        len(steps) > 80 and len(waiting) <= 12
    )  # a game left unfinished, and moves that await their observation


def test_the_ratio_is_1_for_each_policy_before_the_first_step():
    trainer, ratios = Trainer(seated(ppo(TurnBased)), "bob"), {}  # with the agents named afterwards
    compute_loss = trainer.learner.compute_loss_for_module

    def spy(*, module_id, batch, fwd_out, **kwargs):
        log_p = (
            fwd_out["action_dist_inputs"]
            .log_softmax(-1)
            .gather(1, batch["actions"][:, None].long())
        )
        ratios[module_id] = (log_p[:, 0] - batch["action_logp"]).exp()[batch["loss_mask"]].detach()
        return compute_loss(module_id=module_id, batch=batch, fwd_out=fwd_out, **kwargs)

    trainer.learner.compute_loss_for_module = spy
    trainer.update([episode for _ in range(8) for episode in trainer.sample(7)])
    assert ratios.keys() == {"shared", "bob"}
    np.testing.assert_allclose(torch.cat([*ratios.values()]), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("stock", "bob"),
    [
        (lambda: stock_ppo(TurnBased), MaskedPPOModule),
        (lambda: stock_dqn(Simultaneous), RandomRLModule),
        (lambda: stock_vtrace(APPOConfig, TurnBased), RandomLegalModule),
    ],
    ids=["ppo and frozen", "dqn and rllibs random", "appo and random"],
)
def test_one_policy_learns_beside_an_opponent_that_does_not(stock, bob):
    trainer = Trainer(add_masking(seated(stock(), bob, policies_to_train=["shared"])), "shared")
    before = tree.map_structure(np.copy, trainer.learner.module.get_state())
    assert np.isfinite(trainer.train(rounds=1)["total_loss"])
    after = trainer.learner.module.get_state()
    tree.map_structure(np.testing.assert_array_equal, after["bob"], before["bob"])
    assert any((after["shared"][name] != old).any() for name, old in before["shared"].items())


def test_the_random_opponent_is_uniform_over_legal_actions():
    game = TurnBased()
    module = RandomLegalModule(
        observation_space=game.observation_space("bob"), action_space=game.action_space("bob")
    )
    np.random.seed(0)
    masks = torch.tensor([[0, 1, 0, 1, 1, 0]] * 3000)
    actions = module.forward_inference({"obs": {"action_mask": masks}})["actions"]
    assert np.bincount(actions) / 3000 == pytest.approx([0, 1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


def test_a_scripted_opponents_illegal_action_never_reaches_the_game():
    class Stubborn(RLModule):
        def _forward(self, batch, **kwargs):
            return {"actions": np.zeros(len(batch["obs"]["action_mask"]), int)}

    config = seated(stock_ppo(TurnBased), Stubborn, policies_to_train=["shared"])
    with pytest.raises(MaskError, match="Agent 'bob': The action 0 is illegal"):
        make_runner(add_masking(config)).sample(num_timesteps=10)
    with pytest.raises(MaskError, match="of 'bob', Stubborn, would ignore"):
        add_masking(config.multi_agent(policies_to_train=["shared", "bob"]))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda m: 0 * m, "empty on a live"),
        (lambda m: None, "missing"),
        (lambda m: 2 * m, "holds 2"),
    ],
    ids=["empty", "missing", "two"],
)
def test_a_bad_mask_is_refused_with_its_agent(spoil, cause):
    with pytest.raises(MaskError, match=rf"At step \d+ of episode \d+: Agent 'bob': .*{cause}"):
        check_masked_env(Simultaneous({"spoil": spoil, "where": "info"}))
    config = seated(ppo(TurnBased, spoil=spoil)).fault_tolerance(
        restart_failed_sub_environments=True
    )
    with pytest.raises(MaskError, match=f"Agent 'bob': .*{cause}"):
        make_runner(config).sample(num_timesteps=50)


def test_the_check_finds_an_inverted_mask():
    with pytest.raises(MaskError, match="which its mask allows"):
        check_masked_env(TurnBased({"spoil": lambda mask: 1 - mask}))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ppo(TurnBased), "has several agents, and the config has one"),
        (lambda: seated(ppo(StrictEnv)), "has one agent"),
        (lambda: seated(ppo(lambda _: rps.env())), "Agent 'player_0': The action mask is missing"),
        (
            lambda: seated(ppo(TurnBased), RandomLegalModule, policies_to_train=["shared"]),
            "'shared', DefaultPPOTorchRLModule",
        ),
        (lambda: add_masking(seated(ppo(TurnBased), RandomLegalModule)), "policies_to_train"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_at_build(make, cause):
    with pytest.raises(MaskError, match=cause):
        make_runner(make())


def test_a_filter_scales_each_agents_observations_and_not_its_mask():
    config = seated(ppo(TurnBased, centre=100)).env_runners(
        env_to_module_connector=lambda env, spaces, device: MeanStdFilter(multi_agent=True)
    )
    runner = make_runner(config)
    episodes = runner.sample(num_timesteps=120)
    assert all(step in logged(runner) for step in stored(episodes))
    assert filter_statistics(runner, "bob").mean == pytest.approx([100, 100], abs=0.3)
    each = [own.get_observations() for e in episodes for own in e.agent_episodes.values()]
    scaled = np.concatenate([seen["observations"].ravel() for seen in each])
    assert (scaled.mean(), scaled.std()) == pytest.approx((0, 1), abs=0.25)


def test_all_legal_masks_train_bit_for_bit_like_stock():
    def trained(config):
        trainer = Trainer(config, "bob")
        trainer.train()
        return trainer.learner.module.get_state()

    def stock():
        return seated(stock_ppo(GAMES["wrapped simultaneous"][0], where="info", all_legal=True))

    expected = trained(stock().environment(disable_env_checking=True))
    tree.map_structure(np.testing.assert_array_equal, trained(add_masking(stock())), expected)
