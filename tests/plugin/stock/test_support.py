"""Each cell of the table in docs/masking.md, for each algorithm that its column names."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from ray.rllib.algorithms import (
    APPOConfig,
    BCConfig,
    DQNConfig,
    IMPALAConfig,
    MARWILConfig,
    PPOConfig,
)
from ray.tune import register_env

from rllib_masked_trading import (
    MaskedA2CConfig,
    MaskedDQNConfig,
    MaskedPPOConfig,
    UserError,
    add_masking,
)
from rllib_masked_trading.plugin.stock.offline import check_steps
from tests.masking.envs import NESTED, StrictEnv
from tests.masking.games import TurnBased
from tests.masking.rich import RichEnv
from tests.plugin import arrays
from tests.plugin.stock.configs import make_runner, seated, small, vector_env

STOCK = {"PPO": PPOConfig, "APPO": APPOConfig, "IMPALA": IMPALAConfig, "DQN": DQNConfig}
STOCK |= {"BC": BCConfig, "MARWIL": MARWILConfig}
ARRAY = {"array PPO": MaskedPPOConfig, "array A2C": MaskedA2CConfig, "array DQN": MaskedDQNConfig}


class Plain(torch.nn.Linear):
    def __init__(self, observation_space, outputs):
        super().__init__(observation_space.shape[0], outputs)


def on(env=StrictEnv, **env_config):
    return lambda config, is_array: config.environment(env, env_config=env_config)


def vector(mode):
    def change(config, is_array):
        make = vector_env(mode)
        register_env(mode.name, lambda context: make({"num_envs": 8 if is_array else 2}))
        config.environment(mode.name)
        return (
            config if is_array else config.env_runners(gym_env_vectorize_mode="vector_entry_point")
        )

    return change


def recurrent(config, is_array):
    if is_array:
        return config.training(network="gru")
    return config.rl_module(
        model_config={"use_lstm": True, "lstm_cell_size": 4, "fcnet_hiddens": [4]}
    )


def plain_module(config, is_array):
    try:
        return config.training(network=Plain)
    except TypeError as error:  # a stock config has no such setting
        raise UserError(str(error)) from None


# By the first words of each row.
ROWS = {
    "Discrete actions": on(),
    "MultiDiscrete, dependent": on(RichEnv, case="dict"),
    "Tuple actions": on(RichEnv, case="tuple"),
    "Only continuous": on(actions=spaces.Box(-1, 1, (5,))),
    "Box, Discrete": on(
        inner=spaces.Dict(
            dict(NESTED) | dict(zip("ab", NESTED["state"], strict=True), state=spaces.Discrete(2))
        )
    ),
    "Tuple observations": on(inner=NESTED),
    "Other observations": on(inner=spaces.Text(4)),
    "Recurrent": recurrent,
    "[A plain torch module]": plain_module,
    "Vector envs with next-step": vector(AutoresetMode.NEXT_STEP),
    "Vector envs with same-step": vector(AutoresetMode.SAME_STEP),
    "[Several agents]": lambda config, is_array: seated(config.environment(TurnBased)),
}


def table():
    page = (Path(__file__).parents[3] / "docs/masking.md").read_text()
    lines = re.search(r"^\| \| PPO.*?\n\n", page, re.MULTILINE | re.DOTALL)[0].strip().splitlines()
    (_, *columns), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    for title, *cells in rows:
        (row,) = (start for start in ROWS if title.startswith(start))
        yield row, {n: cell for c, cell in zip(columns, cells, strict=True) for n in c.split(", ")}


def attempt(name, change):
    if name in ARRAY:
        with arrays.built(change(arrays.small(ARRAY[name]), True)) as algorithm:
            return algorithm.env_runner.sample()
    config = add_masking(change(small(STOCK[name](), StrictEnv, {}, None), False))
    runner = make_runner(config)
    if isinstance(config, MARWILConfig):
        check_steps(config, [], runner.module.observation_space, runner.module.action_space)
    return runner.sample(num_timesteps=2)


@pytest.mark.parametrize(("row", "cells"), list(table()), ids=list(ROWS))
def test_it_acts_or_is_refused_as_the_docs_say(ray_cluster, row, cells):
    assert cells.keys() == {*STOCK, *ARRAY}
    for name, cell in cells.items():
        print(name)  # shown if it fails
        with {"yes": nullcontext(), "no": pytest.raises(UserError)}[cell]:
            attempt(name, ROWS[row])
