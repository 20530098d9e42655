"""What can be shown of the GPU's code on a machine that has none."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import rllib_masked_trading.envs.compiled_env.cuda  # noqa: F401  (it declares `rng` to CUDA)
from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.envs.cuda import kernel_of
from rllib_masked_trading.market.sim import step
from tests.envs.compiled_env.couriers import Courier
from tests.gpu.books import shares
from tests.market.sim.cuda_parity import small_market

pytestmark = pytest.mark.slowest

SIMULATE = """
import sys
sys.modules["ray"] = None
from tests.gpu.checks import checks, the_device
STEPS = "accounts", "books under limits", "books with no limits", "a compiled env"
TRAINING = "ppo, a compiled env: graphs", "ppo with set, a compiled env: the host"
for title, check in checks().items():
    if title.startswith(STEPS + TRAINING):
        check(the_device())
        print(title)
"""


def test_each_kind_of_env_steps_as_on_the_cpu_under_numbas_simulator_and_needs_no_ray():
    result = subprocess.run(
        [sys.executable, "-c", SIMULATE],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert len(result.stdout.splitlines()) == 6, result.stderr


@pytest.fixture
def h100(monkeypatch):
    """Answers what Numba asks of the driver. Kernels are compiled, and are not loaded."""
    device = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    monkeypatch.setattr(
        "numba.cuda.cudadrv.devices.get_context", lambda: SimpleNamespace(device=device)
    )
    monkeypatch.setattr("numba.cuda.dispatcher._Kernel.bind", lambda kernel: None)


def compile_for(function, arguments, *own):
    """In a new dispatcher, as another process would have."""
    dispatcher = kernel_of.__wrapped__(function)
    kernel = dispatcher.compile(tuple(map(numba.typeof, (arguments, 2, 1, own))))
    ptx = kernel.inspect_asm((9, 0))
    assert ".target sm_90" in ptx and not re.search(r"\.extern\s+\.func", ptx)
    return ptx, sum(dispatcher.stats.cache_hits.values())


def in_float32(out):
    return out._replace(reward=np.zeros(2, "f4"), raw_reward=np.zeros(2, "f4"))


@pytest.mark.parametrize("make", [small_market, shares])
def test_the_simulator_compiles_for_an_h100(make, h100):
    market, actions = make(), np.zeros(2, np.int64)
    out, arguments = in_float32(market.new_step(2)), market.arguments(market.new_books(2, None))
    calls = [(step.locate, actions), (step.advance, actions, out)]
    if market.universe:
        calls = [(step.choose, np.zeros((2, 3)), True, actions, out.mask)]
        calls += [(step.advance, actions, out)]
    for function, *own in calls:
        ptx, _ = compile_for(function, arguments, *own)
        assert ("bar.sync" in ptx) == bool(market.universe)
    assert "div.rn.f64" in ptx  # money stays in double precision


def test_a_compiled_env_compiles_for_an_h100_and_is_then_found_on_disk(h100):
    envs = CompiledEnvs(Definition.of(Courier()), 2, np.random.SeedSequence(0))
    own = np.zeros(2, np.int64), in_float32(envs.new_step())
    first, again = (
        compile_for(envs.compiled_step().advance, envs.arguments, *own) for _ in range(2)
    )
    assert again == (first[0], 1)
