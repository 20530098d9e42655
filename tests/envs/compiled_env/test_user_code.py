"""A user's own files: what compiles, what is said of the rest, and what an edit changes."""

import importlib
import re
import sys

import pytest

from rllib_masked_trading import UserError, check_masked_env
from rllib_masked_trading.envs.compiled_env import program
from rllib_masked_trading.envs.compiled_env.definition import Definition

pytestmark = pytest.mark.slow

GAME = """
import json, random
from typing import NamedTuple
import numba, numpy as np
from gymnasium.spaces import Box, Discrete
from rllib_masked_trading import CompiledEnv
import game_rules

class Wind(NamedTuple):
    normal: float
    random: float

NAMES, LOG, WIND = {{"a": 1}}, [], Wind(1.0, 2.0)

@numba.njit
def doubled(x):
    return 2 * x

def helper(state, constants, rng):
    {helper}  # helper

class Game(CompiledEnv):
    BONUS = 100

    def __init__(self):
        self.state = np.dtype([("seen", "?", 3), ("load", "u1", 3), ("at", "i4")])
        self.observation_space, self.action_space = Box(0, 1, (2,)), Discrete(3)
        self.constants = (np.zeros(3),)

    @staticmethod
    def start(state, constants, rng):
        state["seen"][0] = True
        state["load"][:] = 200

    @staticmethod
    def advance(state, constants, action, rng):
        {advance}  # advance

    @staticmethod
    def observe(state, constants, observation, mask):
        {observe}  # observe
"""
USUAL = {
    "helper": "return 0",
    "advance": "return helper(state, constants, rng), False",
    "observe": 'mask[:] = ~state["seen"]',
}
RULES = """import numpy
FEE = 1
RATES = numpy.array([1, 10])
def fee(*, extra=0): return FEE + RATES[1] * 2 + extra"""


@pytest.fixture
def game(tmp_path, monkeypatch):
    """Writes the files and imports them afresh, as a new process would."""

    def forget():
        for name in ("game", "game_rules"):
            sys.modules.pop(name, None)

    def make(rules=RULES, **lines):
        (tmp_path / "game.py").write_text(GAME.format(**USUAL | lines))
        (tmp_path / "game_rules.py").write_text(rules)
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("game").Game()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(program, "_programs", {})
    yield make
    forget()


def reward_of(env):
    assert env.reset(seed=0)[1]["action_mask"].tolist() == [0, 1, 1]
    return env.step(1)[1]


def at_line(part, code, reason):
    number = next(i for i, line in enumerate(GAME.splitlines(), 1) if line.endswith(f"# {part}"))
    return rf"game\.py, line {number}:\n +{re.escape(code)}.*\n.*{reason}"


@pytest.mark.slowest
def test_helpers_and_globals_compile_and_no_edit_of_them_is_missed(game):
    helper = "return doubled(game_rules.fee()) + Game.BONUS + WIND.normal + state.load[0] * 2"
    env = game(helper=helper)
    assert reward_of(env) == 2 * 21 + 100 + 1 + 400
    with env.uncompiled():
        assert reward_of(env) == 543
    program._programs.clear()  # the code is then found on disk, if its name is the same
    assert reward_of(game(RULES.replace("10]", "20]"), helper=helper)) == 583

    def key(rules=RULES, bonus=100):
        env = game(rules, helper=helper)
        type(env).BONUS = bonus
        return program.program_of(Definition.of(env)).key

    edits = [RULES.replace("FEE = 1", "FEE = 2"), RULES.replace("* 2", "* 3")]
    edits.append(RULES.replace("extra=0", "extra=1"))
    assert len({key(), key(bonus=5), *map(key, edits)}) == 5
    assert key() == key(f"# a comment\n{RULES}")


@pytest.mark.slowest
@pytest.mark.parametrize(
    "part, code, reason",
    [
        ("helper", "return len(json.dumps(1))", "`dumps` cannot be used"),
        ("helper", 'return NAMES["a"]', "`NAMES` cannot be used"),
        ("helper", "return state.fuel", "no field `fuel`"),
        ("helper", "return fule", "`fule` is not defined"),
        ("helper", "return np.random.rand()", "draw from `rng`"),
        ("helper", "return random.random()", "draw from `rng`"),
        ("helper", "return rng.random(3)", "one number at a time"),
        ("helper", "constants[0][1] = 2", "cannot be changed"),
        ("observe", "observation = np.ones(2); mask[:] = True", "leaves the given `observation`"),
        ("observe", "mask, other = ~state.seen, 0", "leaves the given `mask`"),
        ("observe", "mask[:] = True; return np.ones(2)", "leaves the given `observation`"),
        ("helper", "return helper(state, constants, rng)", "cannot call itself"),
        ("advance", "return 1.0", "reward, terminated"),
        ("advance", "LOG.append(action)", "cannot be changed"),
        ("advance", "return state.load[action / 2], False", "whole number"),
        ("advance", 'with open("f") as f: pass', "opens no file"),
    ],
)
def test_code_that_will_not_compile_gets_its_line_and_a_reason(game, part, code, reason):
    with pytest.raises(UserError, match=at_line(part, code, reason)) as caught:
        game(**{part: code}).reset()
    assert len(str(caught.value).splitlines()) == 3


@pytest.mark.parametrize("use", [check_masked_env, reward_of])
def test_a_bad_index_gets_its_line_compiled_or_not(game, use):
    code = "state.load[action + 2] = 1; return 0, False"
    with pytest.raises(UserError, match=at_line("advance", code, "out of bounds")):
        use(game(advance=code))


@pytest.mark.parametrize("code", ["return rng.choice(3)", "return rng.random(3)"])
def test_the_check_says_how_rng_draws(game, code):
    with pytest.raises(UserError, match=at_line("helper", code, "one number at a time")):
        check_masked_env(game(helper=code))


@pytest.mark.parametrize(
    "lines, message",
    [
        ({"observe": "mask[1] = mask[2] = state.at == 0"}, "mask is empty"),
        ({"observe": "mask[1:] = True; observation[0] = np.nan if state.at else 0"}, "`observe`"),
        ({"helper": "return np.inf"}, "reward that is not finite"),
    ],
)
def test_an_empty_mask_or_a_value_that_is_not_finite_stops_it(game, lines, message):
    env = game(advance="state.at += 1; return helper(state, constants, rng), False", **lines)
    with pytest.raises(UserError, match=message), env.uncompiled():
        reward_of(env)


def test_the_check_runs_the_functions_as_python_and_then_compiles_them(game):
    env = game(advance="LOG.append(action); return 0, False")
    with pytest.raises(UserError, match="does not compile"):
        check_masked_env(env, steps=30)
    assert set(sys.modules["game"].LOG) == {1, 2}
