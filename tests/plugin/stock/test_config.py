import pytest
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rllib_masked_trading.errors import MaskError
from rllib_masked_trading.plugin.stock.config import add_masking
from rllib_masked_trading.plugin.stock.dqn import MaskedDQNModule
from rllib_masked_trading.plugin.stock.ppo import MaskedPPOModule
from tests.masking.envs import StrictEnv
from tests.plugin.stock.configs import make_runner, ppo, stock_ppo

MODEL = {"fcnet_hiddens": [7]}


def local(config):
    return config.environment(StrictEnv).env_runners(num_env_runners=0)


@pytest.mark.parametrize(
    ("stock", "module_class"), [(PPOConfig, MaskedPPOModule), (DQNConfig, MaskedDQNModule)]
)
@pytest.mark.parametrize(
    "build",
    [
        lambda c: add_masking(local(c).rl_module(model_config=MODEL)),
        lambda c: local(add_masking(c)).rl_module(model_config=DefaultModelConfig(**MODEL)),
        lambda c: add_masking(local(c).rl_module(rl_module_spec=RLModuleSpec(model_config=MODEL))),
        lambda c: add_masking(add_masking(local(c).rl_module(model_config=MODEL))),
    ],
    ids=["last", "first", "spec", "twice"],
)
def test_the_users_model_config_is_kept_in_any_order(stock, module_class, build):
    config = stock().update_from_dict(build(stock()).to_dict())  # as Tune passes it on
    module = make_runner(config).module
    assert type(module) is module_class
    assert next(module.encoder.parameters()).shape == (7, 3)


def test_dqn_settings_made_afterwards_reach_the_module():
    config = local(add_masking(DQNConfig())).training(num_atoms=7, dueling=False, double_q=False)
    module = make_runner(config).module
    assert (module.num_atoms, module.uses_dueling, module.uses_double_q) == (7, False, False)


def test_a_subclass_of_the_masked_module_is_kept():
    class Own(MaskedPPOModule):
        pass

    config = add_masking(stock_ppo().rl_module(rl_module_spec=RLModuleSpec(Own)))
    assert type(make_runner(config).module) is Own


class Unmasked(DefaultPPOTorchRLModule):
    pass


def old_stack(config):
    return config.api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (old_stack, "old API stack"),
        (lambda c: c.offline_data(input_="episodes"), "Only BC and MARWIL"),
        (lambda c: c.multi_agent(policies={"a"}).offline_data(output="out"), "multi-agent offline"),
        (lambda c: c.rl_module(rl_module_spec=RLModuleSpec(Unmasked)), "Unmasked, would ignore"),
    ],
)
def test_a_config_that_cannot_honour_masks_is_refused_before_and_after(change, cause):
    with pytest.raises(MaskError, match=cause):
        add_masking(change(stock_ppo()))
    with pytest.raises(MaskError, match=cause):
        make_runner(change(ppo()))


def test_other_algorithms_and_runners_are_refused():
    class Own(SingleAgentEnvRunner):
        pass

    for other in (SACConfig, CQLConfig, IQLConfig):
        with pytest.raises(MaskError, match=f"not {other.__name__}"):
            add_masking(other())
    with pytest.raises(MaskError, match="Own, would not check masks"):
        add_masking(PPOConfig().env_runners(env_runner_cls=Own))


def test_evaluation_cannot_drop_the_masked_module():
    config = ppo().evaluation(evaluation_config={"_rl_module_spec": RLModuleSpec(Unmasked)})
    with pytest.raises(MaskError, match="Unmasked, would ignore"):
        make_runner(config)


def test_connectors_that_the_driver_would_build_unprotected_are_refused():
    config = ppo().env_runners(
        create_local_env_runner=False, env_to_module_connector=lambda env: MeanStdFilter()
    )
    with pytest.raises(MaskError, match="Call add_masking after env_runners"):
        make_runner(config)
    assert make_runner(add_masking(config)).sample(num_timesteps=4)
