"""On a GPU, or with NUMBA_ENABLE_CUDASIM=1 under Numba's simulator."""

import pytest
import torch

from tests.gpu.checks import SIMULATED, checks, the_device

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (SIMULATED or torch.cuda.is_available()), reason="needs a GPU"),
]


@pytest.mark.parametrize("title", checks())
def test_on_the_device(title):
    checks()[title](the_device())
