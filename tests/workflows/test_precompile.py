"""The process that compiles ahead is silent, so nothing else would show that it had broken."""

import pytest

from rllib_masked_trading.learning import optimizer
from rllib_masked_trading.workflows.precompile import compile_ahead


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "dqn"])
def test_compiling_ahead_gets_as_far_as_a_compiled_gradient_step(algorithm, monkeypatch):
    steps = []
    monkeypatch.setattr(optimizer, "adam_step", lambda *given: steps.append(given))
    compile_ahead("random-walk", f"algorithm.name={algorithm}")
    assert steps
