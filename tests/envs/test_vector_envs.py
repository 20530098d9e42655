"""Stored transitions equal the env's own log, in every vector env that Gymnasium has."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

from rllib_masked_trading.envs.gym_source import GymSource
from rllib_masked_trading.learning.rollout.collector import Collector
from tests.learning.helpers import make_trainer, seed
from tests.learning.logged_env import LoggedEnv, stored_rows

VECTORS = {
    "sync": SyncVectorEnv,
    "sync-uncopied": partial(SyncVectorEnv, copy=False),
    "listed-infos": lambda makers, **mode: DictInfoToList(SyncVectorEnv(makers, **mode)),
    "async": AsyncVectorEnv,
    "async-unshared": partial(AsyncVectorEnv, shared_memory=False),
}


class Shown(LoggedEnv):
    """With a mask as a plain list, or with new arrays at each step."""

    def __init__(self, name, mask_in, listed, reuses):
        super().__init__(name=name, mask_in=mask_in)
        self.listed, self.reuses = listed, reuses

    def action_masks(self):
        return self.mask.tolist() if self.listed else self.mask

    def show(self, terminated=False):
        if not self.reuses:
            self.state, self.mask = self.state.copy(), self.mask.copy()
        shown = super().show(terminated)
        for holder in shown:
            if isinstance(holder, dict) and "action_mask" in holder:
                holder["action_mask"] = self.action_masks()
        return shown


@pytest.mark.slowest
@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.name)
@pytest.mark.parametrize("kind", VECTORS)
def test_stored_transitions_equal_the_log(kind, mode):
    same_step = mode is AutoresetMode.SAME_STEP
    reuses = not (same_step and "async" in kind)  # the worker has reset before it sends
    for mask_in, listed in [("observation", 1), ("info", 0), ("info", 1), ("method", 1)]:
        makers = [partial(Shown, name, mask_in, listed, reuses) for name in range(2)]
        env = VECTORS[kind](makers, autoreset_mode=mode)
        collector = Collector(GymSource(env, seed(), False), make_trainer().network, 2, 5, seed())
        rollouts = [collector.collect(0)[0] for _ in range(6)]
        logs = env.unwrapped.get_attr("log")
        env.close()
        compared = -1 if same_step and mask_in == "method" else None  # the last mask is lost
        for index, log in enumerate(logs):
            stored = stored_rows(rollouts, index)
            assert [row[:compared] for row in stored] == [row[:compared] for row in log]
            assert np.sum([row[4:6] for row in log], 0).all()  # it met both kinds of end
        assert sum(rollout.steps for rollout in rollouts) == sum(map(len, logs))
