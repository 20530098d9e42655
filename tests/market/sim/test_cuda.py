import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch

from tests.market.sim.cuda_parity import check_parity, small_book, small_market


@pytest.mark.slowest
def test_the_cuda_kernel_equals_the_cpu_one_under_numbas_simulator():
    result = subprocess.run(
        [sys.executable, "-m", "tests.market.sim.cuda_parity"],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.stdout.strip() == "equal", result.stderr


@pytest.mark.slowest
@pytest.mark.parametrize("make", [small_market, small_book])
def test_the_device_code_compiles_for_an_h100(make, monkeypatch):
    from numba import cuda

    from rllib_masked_trading.envs.cuda import kernel_of
    from rllib_masked_trading.market.sim import step

    # For each function that the kernel calls, Numba asks the driver which GPU to compile for.
    h100 = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: h100)
    market, actions = make(), np.zeros(2, np.int64)
    out = market.new_step(2)._replace(reward=np.zeros(2, "f4"), raw_reward=np.zeros(2, "f4"))
    choosing = step.choose, (np.zeros((2, 3)), True, actions, out.mask)
    other = choosing if market.universe else (step.locate, (actions,))
    for function, own in (other, (step.advance, (actions, out))):
        signature = tuple(map(numba.typeof, (market.arguments(market.new_books(2, None)), 2, own)))
        ptx, _ = cuda.compile_ptx(kernel_of(function).py_func, signature, cc=(9, 0))
        assert ".target sm_90" in ptx
    assert "div.rn.f64" in ptx  # money stays in double precision


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_cuda_kernel_equals_the_cpu_one_on_a_gpu():
    check_parity("cuda", envs=1000, steps=200)
    check_parity("cuda", envs=300, steps=100, market=small_book())
