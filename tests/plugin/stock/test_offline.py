"""BC and MARWIL on recorded episodes."""

import numpy as np
import pandas as pd
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import unflatten_dict

from rllib_masked_trading import MaskedBCModule, UserError, add_masking, record_episodes
from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.plugin.stock.offline import check_steps
from tests.masking.envs import StrictEnv
from tests.masking.rich import RichEnv
from tests.plugin.stock.configs import MODEL, last_legal, make_runner, offline, ppo


def columns(path):
    return {name: column.to_numpy() for name, column in pd.read_parquet(path).items()}


def trained_here(config, rows):
    """The weights and losses after RLlib's prelearner and learner, without Ray Data."""
    pair = config.observation_space, config.action_space
    spec = config.get_multi_rl_module_spec(spaces={"default_policy": pair})
    torch.manual_seed(0)
    learner = config.learner_class(config=config, module_spec=spec)
    learner.build()
    mapped = (config.prelearner_class or OfflinePreLearner)(
        config=config, spaces=pair, module_spec=spec, module_state=learner.module.get_state()
    )(rows)
    batch = {name: SampleBatch(data) for name, data in unflatten_dict(mapped).items()}
    results = learner.update(batch=MultiAgentBatch(batch, 50), num_epochs=3)
    return learner.module.get_state(), results["default_policy"]["policy_loss"].peek()


@pytest.mark.parametrize("kind", [BCConfig, MARWILConfig])
def test_a_forced_action_teaches_nothing(kind, tmp_path):
    env = StrictEnv(legal=1, inner=spaces.Box(-1, 1, (4, 2)))
    record_episodes(env, last_legal, tmp_path / "steps.parquet", steps=50)
    config = add_masking(offline(kind, tmp_path, env))
    weights, loss = trained_here(config, columns(tmp_path / "steps.parquet"))
    assert loss == 0 and all(np.isfinite(each).all() for each in tree.flatten(weights))


@pytest.mark.parametrize("kind", [BCConfig, MARWILConfig])
def test_all_legal_masks_train_bit_for_bit_like_stock(kind, tmp_path):
    env = StrictEnv(spoil=None)
    record_episodes(env, last_legal, tmp_path / "steps.parquet", steps=50)
    rows, bare = columns(tmp_path / "steps.parquet"), {}
    for name in ("obs", "new_obs"):
        bare[name] = np.stack([seen["observations"] for seen in rows[name]])
        rows[name] = [seen | {"action_mask": np.ones(5)} for seen in rows[name]]
    weights, _ = trained_here(add_masking(offline(kind, tmp_path, env)), rows)
    env.observation_space = env.inner
    expected, _ = trained_here(offline(kind, tmp_path, env), rows | bare)
    tree.map_structure(np.testing.assert_array_equal, weights, expected)


def test_nested_actions_and_masks_are_recorded_and_cloned(tmp_path):
    env = RichEnv({"case": "dict"})

    def any_legal(observation):
        draws = iter(env.action_space.sample, None)
        return next(
            action for action in draws if env.case.legal(observation["action_mask"], action)
        )

    record_episodes(env, any_legal, tmp_path / "steps.parquet", steps=50)
    config, rows = (
        add_masking(offline(BCConfig, tmp_path, env)),
        columns(tmp_path / "steps.parquet"),
    )
    check_steps(config, [rows], env.observation_space, env.action_space)
    assert np.isfinite(trained_here(config, rows)[1])


@pytest.mark.parametrize(
    ("action", "cause"), [(0, "action 0 is illegal"), (9, "action 9 is"), (1.5, r"action 1\.5 is")]
)
def test_an_illegal_recorded_action_names_its_episode(action, cause, tmp_path):
    env = StrictEnv(legal=4)
    record_episodes(env, last_legal, tmp_path / "steps.parquet", steps=50)
    config, rows = offline(BCConfig, tmp_path, env), columns(tmp_path / "steps.parquet")
    row = np.flatnonzero(rows["eps_id"] == "3")[2]
    rows["actions"] = np.where(np.arange(50) == row, action, rows["actions"])
    with pytest.raises(MaskError, match=f"At step 2 of recorded episode '3': The {cause}"):
        check_steps(config, [rows], env.observation_space, env.action_space)
    del rows["eps_id"]
    with pytest.raises(MaskError, match=f"At row {row} of the recorded data"):
        check_steps(config, [rows], env.observation_space, env.action_space)


def test_a_reader_that_would_not_check_is_refused(tmp_path):
    class Own(OfflinePreLearner):
        pass

    with pytest.raises(MaskError, match="prelearner_class would not check"):
        add_masking(offline(BCConfig, tmp_path, StrictEnv(), prelearner_class=Own))


def test_an_lstm_that_would_see_single_steps_is_refused(tmp_path):
    config = offline(BCConfig, tmp_path, StrictEnv()).rl_module(model_config={"use_lstm": True})
    with pytest.raises(MaskError, match="set input_read_episodes"):
        add_masking(config).offline_data_class(config)


@pytest.mark.parametrize("shared", [False, True])
def test_ppo_goes_on_from_a_clone_of_its_own_size(shared):
    module = make_runner(ppo(model={"vf_share_layers": shared})).module
    given = {"observation_space": module.observation_space, "action_space": module.action_space}
    clone = MaskedBCModule(**given, model_config=MODEL)
    module.set_state(clone.get_state())
    batch = {"obs": {"observations": torch.rand(4, 3), "action_mask": torch.ones(4, 5)}}
    torch.testing.assert_close(module.forward_inference(batch), clone.forward_inference(batch))
    deeper = MaskedBCModule(**given, model_config=MODEL | {"fcnet_hiddens": [16, 16]})
    with pytest.raises(UserError, match="same spaces and model_config"):
        module.set_state(deeper.get_state())
