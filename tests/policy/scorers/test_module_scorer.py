from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rllib_masked_trading.policy.scorers.module_scorer import ModuleScorer

ROWS, ACTIONS = 70, 4


class Remembering(torch.nn.Module):
    """As much of a recurrent RLModule as a scorer calls."""

    inner_space = spaces.Box(-3, 3, (6,))

    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.calls = prepare, 0
        self.cell, self.head = torch.nn.Linear(6 + 16, 16), torch.nn.Linear(16, ACTIONS)

    def get_initial_state(self):
        return {"h": np.full(16, 0.5, np.float32)}

    def raw_logits(self, observations, state):
        self.calls += 1
        memory = self.cell(torch.cat([self.prepare(observations[:, 0]), state["h"]], 1)).relu()
        return self.head(memory)[:, None], {"state_out": {"h": memory}}


def refuses_made_up_rows(x):
    assert (x == x.round()).all()
    return x


@pytest.mark.parametrize(
    ("prepare", "calls"),
    [(torch.neg, 3), (lambda x: x - x.amax(0), ROWS), (refuses_made_up_rows, ROWS)],
)
def test_a_module_scores_in_batches_only_where_no_row_can_tell(prepare, calls):
    torch.manual_seed(0)
    module, rng = Remembering(prepare), np.random.default_rng(0)
    scorer = ModuleScorer(module, SimpleNamespace(algorithm="ppo", actions=ACTIONS), 1.0)
    x, masks = rng.integers(-3, 4, (ROWS, 6)).astype(np.float32), np.ones((ROWS, ACTIONS), bool)
    state = rng.random((ROWS, 16), np.float32)
    logits, extras = module.raw_logits(
        torch.tensor(x[:1, None]), {"h": torch.tensor(state[:1]) + 0.5}
    )
    alone = state.copy()
    each = [scorer.values(x[i : i + 1], masks[:1], alone[i : i + 1]) for i in range(ROWS)]
    module.calls = 0

    assert (scorer.values(x, masks, state) == np.concatenate(each)).all()
    assert (state == alone).all() and module.calls == calls
    np.testing.assert_allclose(each[0], logits[0].detach(), atol=1e-5)
    np.testing.assert_allclose(state[:1] + 0.5, extras["state_out"]["h"].detach(), atol=1e-5)
