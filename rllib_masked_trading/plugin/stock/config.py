"""`add_masking`: the one call that masks a stock config."""

from typing import TypeVar

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.marwil import MARWILConfig

from rllib_masked_trading.plugin.stock.connectors import keep_mask_from_connectors
from rllib_masked_trading.plugin.stock.dqn_learner import require_working_dqn, use_masked_learner
from rllib_masked_trading.plugin.stock.offline import check_recorded_data
from rllib_masked_trading.plugin.stock.runner import runner_class
from rllib_masked_trading.plugin.stock.support import require_masked_modules, use_masked_modules

Config = TypeVar("Config", bound=AlgorithmConfig)


def add_masking(config: Config) -> Config:
    """Make a config of PPO, APPO, IMPALA, DQN, BC or MARWIL honour action masks, and return it.

    One agent's observation must be `{"observations": ..., "action_mask": ...}`; `MaskedEnv` adapts
    other envs. With `multi_agent()`, PettingZoo's envs and RLlib's are taken as they come.

    Like RLlib's own setters this changes `config` in place, and can come anywhere in a chain. It
    sets only plain settings, so it survives `to_dict()`, Tune and checkpoints.

    Raises `MaskError` for a config that cannot honour a mask. A fault in the env's spaces is
    raised when the algorithm is built, and one in a mask by the call that meets it.
    """
    use_masked_modules(config)
    require_masked_modules(config)
    config.env_runners(env_runner_cls=runner_class(config))
    keep_mask_from_connectors(config)
    if isinstance(config, DQNConfig):
        use_masked_learner(config)
        require_working_dqn(config)
    if isinstance(config, MARWILConfig):
        check_recorded_data(config)
    return config
