import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from rllib_masked_trading.market.sim.account_step import State, advance_env
from rllib_masked_trading.market.sim.cpu import CpuSimulator
from tests.market.sim.cuda_parity import check_parity, small_market


@pytest.mark.slow
def test_the_cuda_kernel_equals_the_cpu_one_under_numbas_simulator():
    result = subprocess.run(
        [sys.executable, "-m", "tests.market.sim.cuda_parity"],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "equal", result.stderr


@pytest.mark.slow
def test_the_device_code_compiles_for_an_h100(monkeypatch):
    from numba import cuda

    # For each function that the kernel calls, Numba asks the driver which GPU to compile for.
    h100 = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: h100)
    market = small_market()
    state = State(*CpuSimulator(market, 2, np.random.SeedSequence(0))._state)
    out = market.new_step(2)._replace(reward=np.zeros(2, "f4"), raw_reward=np.zeros(2, "f4"))
    arguments = (0, market.arrays(), state, 0, out)
    signature = tuple(map(numba.typeof, arguments))
    ptx, _ = cuda.compile_ptx(advance_env, signature, cc=(9, 0), device=True)
    assert ".target sm_90" in ptx
    assert "div.rn.f64" in ptx  # money stays in double precision


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_cuda_kernel_equals_the_cpu_one_on_a_gpu():
    check_parity("cuda", envs=1000, steps=200)
