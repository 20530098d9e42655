"""Each name that an RLlib checkpoint of the first release can hold is still found by pickle."""

import pickle

import pytest

from rllib_masked_trading.moved import MOVED

# What RLlib stores by itself: the classes of a config and of each component.
COMPONENTS = {
    "plugin.algorithms": "MaskedPPO MaskedA2C MaskedDQN",
    "plugin.learner": "ArrayLearner",
    "plugin.modules": "ArrayPolicyModule ArrayQModule",
    "plugin.runner": "ArrayEnvRunner",
    "plugin.stock.connectors": "InnerConnectors InnerPipeline",
    "plugin.stock.offline": "MaskedOfflineData MaskedPreLearner",
    "plugin.stock.runner": "MaskedEnvRunner MaskedMultiAgentEnvRunner MaskedRecordingEnvRunner",
}
# What an `env_config` can hold: a built market, or the sections of an experiment.
ENV_CONFIG = {
    "data.settings": "DataSettings SplitSettings",
    "evaluation.settings": "WalkForwardSettings",
    "learning.env_settings": "EnvSettings",
    "learning.settings": "AlgorithmSettings ForecasterSettings",
    "market.book": "Universe",
    "market.book_settings": "BookSettings",
    "market.kernel.records": "Record",  # in later checkpoints, as the type of a market's arrays
    "market.market": "Market",
    "market.settings": "AccountSettings RewardSettings RuleSettings SymbolSettings",
    "plugin.settings": "RunSettings",
}
# A script's callbacks, envs and modules are stored as code, with each public name that they use.
PUBLIC = {
    "data.reading.load": "load_bars",
    "errors": "UserError",
    "evaluation.recording": "record_backtest record_episodes",
    "experiment": "Experiment",
    "market.envs": "TradingEnv TradingVectorEnv",
    "masking.conformance": "check_masked_env",
    "masking.wrapper": "MaskedEnv",
    "plugin.algorithms": "MaskedPPOConfig MaskedA2CConfig MaskedDQNConfig",
    "plugin.saving.command": "save_policy",
    "plugin.stock.bc": "MaskedBCModule",
    "plugin.stock.config": "add_masking",
    "plugin.stock.dqn": "MaskedDQNModule",
    "plugin.stock.opponents": "RandomLegalModule",
    "plugin.stock.ppo": "MaskedPPOModule",
    "policy.account": "LiveAccount",
    "policy.broker": "Fill",
    "policy.live_book": "LiveBook",
    "policy.policy": "Policy",
    "workflows.backtest": "backtest",
    "workflows.compare": "compare",
    "workflows.features": "load_features",
    "workflows.serve.replay": "replay_log",
    "workflows.sweep.command": "tune",
    "workflows.sweep.walk_forward": "walk_forward",
    "workflows.train.callbacks": "Callback Validation",
    "workflows.train.command": "train",
}
STORED = [
    (f"rllib_masked_trading.{module}", name)
    for table in (COMPONENTS, ENV_CONFIG, PUBLIC)
    for module, names in table.items()
    for name in names.split()
]


@pytest.mark.parametrize(("module", "name"), STORED)
def test_pickle_finds_it(module, name):
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))


def test_the_table_holds_no_other_module():
    assert MOVED.keys() <= {module for module, _ in STORED}
