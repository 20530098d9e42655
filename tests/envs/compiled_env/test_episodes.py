"""A compiled env's episodes, by each way of playing them."""

import copy
import math
import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from scipy import stats

from rllib_masked_trading import UserError, check_masked_env
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.draws import Random, seed_words
from rllib_masked_trading.envs.compiled_env.env import definition_of
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.envs.compiled_env.uncompiled import as_compiled
from rllib_masked_trading.envs.side_by_side import side_by_side
from rllib_masked_trading.errors import IllegalActionError
from rllib_masked_trading.learning.rollout.collector import Collector
from rllib_masked_trading.networks import devices
from tests.envs.compiled_env.couriers import TOLL, Courier
from tests.learning.helpers import make_trainer, seed

pytestmark = pytest.mark.slow


def play(env, number):
    """By the first legal action: the observations, the rewards and the last step's other parts."""
    seen, rewards = [env.reset(seed=number)[0]], []
    while True:
        observation, reward, *ending = env.step(env.unwrapped.action_masks().argmax())
        seen.append(observation)
        rewards.append(reward)
        if any(ending[:2]):
            return np.array(seen), np.array(rewards), ending


def collector_of(env, number=0, **settings):
    network = make_trainer(21, 7, scrambled=True, **settings).network
    return Collector(CompiledEnvs(Definition.of(env), 6, seed(number)), network, 6, 9, seed(number))


def test_an_episode_is_the_one_that_its_functions_describe():
    env, endings = Courier(), set()
    for number in range(20):
        seen, rewards, (terminated, truncated, info) = play(env, number)
        stops = np.flatnonzero(seen[0, :, 2])
        route = np.vstack([[0, 0], seen[0, stops[:5], :2]])
        legs = np.hypot(*np.diff(route, axis=0).T)
        assert rewards == pytest.approx(2 * stops[:5] / 6 - legs - TOLL, abs=0.05)
        assert (terminated, truncated) == (len(stops) <= 5, len(stops) > 5)
        assert (info["length"], info["size"]) == (pytest.approx(legs.sum()), len(stops))
        assert not seen[-1, stops[:5]].any()  # what `observe` leaves alone is 0
        assert env.read_state()["at"] == stops[:5][-1]
        endings.add(terminated)
    assert endings == {True, False}


def test_uncompiled_and_side_by_side_it_plays_the_same():
    env, numbers = Courier(), [3, 8, 3, 5]
    expected = [play(env, number) for number in numbers]
    with env.uncompiled():
        seen, rewards, _ = play(env, 8)
    assert (seen == expected[1][0]).all() and rewards == pytest.approx(expected[1][1], abs=1e-6)
    with side_by_side(Courier, 100) as envs:
        assert envs.fits(range(100)) == 100
        shown, live, returns = envs.reset(numbers), np.arange(4), np.zeros(4)
        before = envs.random_state()
        while len(live):
            shown = envs.step(shown.mask.argmax(1), live)
            returns[live] += shown.reward[live]
            live = live[~shown.ended[live]]
        assert returns == pytest.approx([each[1].sum() for each in expected], abs=1e-12)
        assert envs.numbers(1)["length"] == expected[1][2][2]["length"]
        assert envs.random_state() != before


def test_it_refuses_an_illegal_action_and_a_step_past_the_end():
    env = Courier()
    with pytest.raises(gym.error.ResetNeeded):
        env.step(1)
    env.reset(seed=0)
    for action in (0, 7, -6):
        with pytest.raises(IllegalActionError):
            env.step(action)
    play(env, 0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(1)


def test_a_reset_takes_up_new_constants():
    env = Courier()
    before = play(env, 0)[1]
    env.constants, env.max_steps = (np.linspace(0, 1, 7), 8), 1
    assert play(env, 0)[1] == pytest.approx([before[0] + 1])  # stop 1 is worth a sixth


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_alike_and_apart(duplicate):
    env = Courier()
    env.reset(seed=1)
    twin = duplicate(env)
    np.testing.assert_equal(twin.step(1), env.step(1))


@pytest.mark.slowest
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_the_fused_rollout_equals_the_plain_one(name, monkeypatch):
    fused = collector_of(Courier(), name=name)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "compiles", lambda tensor: False)
        plain = collector_of(Courier(), name=name)
    monkeypatch.setattr(fused.source, "advance", None)
    got, expected = (each.collect(0.3)[0] for each in (fused, plain))
    for mine, theirs in zip(got.columns(), expected.columns(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)
    assert got.mask[:-1].gather(2, got.action.unsqueeze(2)).all()
    assert got.terminated.any() and got.truncated.any()
    # Only a truncated episode has stops left, and the next begins with all of its own.
    assert got.final_mask.any(1).tolist() == got.truncated[got.ended].tolist()
    assert got.mask[1:, :, 1][got.ended].all()
    assert fused.source.episode_numbers()["size"][1] == got.ended.sum()
    assert fused.source.episode_numbers() == {}


def test_a_restored_collector_goes_on_exactly_unless_the_state_has_other_fields():
    first, second = collector_of(Courier()), collector_of(Courier(), 1)
    first.collect(0.0)
    second.set_state(state := first.get_state())
    np.testing.assert_equal(*(each.collect(0.0)[0].numpy().columns() for each in (first, second)))
    state["source"]["state.fuel"] = state["source"].pop("state.size")
    with pytest.raises(UserError, match=r"state\.fuel, state\.size"):
        second.set_state(state)


def test_only_an_env_that_nothing_changes_is_stepped_without_gymnasium():
    class Doubled(Courier):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 2 * reward, *rest

    spec = gym.envs.registration.EnvSpec("Courier-v0", Courier, max_episode_steps=3)
    assert definition_of(gym.make(spec)).max_steps == 3
    assert definition_of(gym.make(spec, max_episode_steps=9)).max_steps == 5
    assert definition_of(gym.wrappers.TransformReward(Courier(), abs)) is None
    assert definition_of(Doubled()) is None
    check_masked_env(gym.make(spec), steps=20)


@pytest.mark.parametrize(
    "attribute, value, message",
    [
        ("state", [("name", "U5")], r"self.state\['name'\] is <U5"),
        ("state", [("jobs", [("due", "i4")], 3)], "array of records"),
        ("state", [("grid", "f8", (4000, 4000))], "the limit is"),
        ("state", None, "must name its fields"),
        ("observation_space", Discrete(3), "must be a Box"),
        ("action_space", Box(0, 1), "must be Discrete"),
        ("constants", np.zeros(3), "must be a tuple"),
        ("constants", ([[1], [1, 2]],), "ragged"),
        ("max_steps", 0, "from 1"),
        ("reported", ("xy",), "single numbers: at, length, size"),
        ("start", lambda self, state, constants, rng: None, "@staticmethod def start"),
    ],
)
def test_a_wrong_declaration_is_named(attribute, value, message):
    env = Courier()
    setattr(env, attribute, value)
    with pytest.raises(UserError, match=f"Courier: .*{message}"):
        env.reset()


def test_every_field_is_aligned_as_a_gpu_needs():
    state = Definition.of(Courier()).slot["state"]
    assert Courier().state.fields["at"][1] % 4
    assert all(offset % kind.base.itemsize == 0 for kind, offset in state.fields.values())


def test_the_draws_have_their_distributions():
    rng = Random(as_compiled(seed_words(seed(), 1)[0].astype(np.int64)))
    for draw, law in [
        (rng.random, stats.uniform()),
        (lambda: rng.uniform(-1, 3), stats.uniform(-1, 4)),
        (lambda: rng.normal(1, 2), stats.norm(1, 2)),
        (lambda: rng.exponential(3), stats.expon(scale=3)),
    ]:
        assert stats.kstest([draw() for _ in range(1000)], law.cdf).pvalue > 0.01
    assert {rng.integers(3) for _ in range(50)} == {0, 1, 2}
    assert {rng.integers(-1, 1) for _ in range(50)} == {-1, 0}
    orders = []
    for _ in range(600):
        rng.shuffle(order := np.arange(3))
        orders.append(order)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == math.factorial(3) and stats.chisquare(counts).pvalue > 0.01


WITHOUT_NUMBA = """
from tests.envs.compiled_env.couriers import Courier
from tests.learning.helpers import make_trainer, run, seed
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.learning.rollout.collector import Collector

for name in ("ppo", "dqn"):
    for network in ("mlp", "gru"):
        trainer = make_trainer(21, 7, name=name, network=network, warmup_steps=0, batch_size=16)
        source = CompiledEnvs(Definition.of(Courier()), 6, seed())
        run(trainer, Collector(source, trainer.network, 6, 9, seed()), 100)
        print(trainer.adam.steps > 0)
"""


@pytest.mark.slowest
def test_it_trains_with_numba_turned_off_as_an_error_advises(request):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_NUMBA],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["True"] * 4, done.stderr
