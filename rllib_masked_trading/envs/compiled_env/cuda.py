"""Many copies of a `CompiledEnv` on a GPU."""

import numpy as np
from numba import config, cuda

from rllib_masked_trading.envs.compiled_env.definition import Definition
from rllib_masked_trading.envs.compiled_env.draws import declare_methods
from rllib_masked_trading.envs.compiled_env.source import CompiledEnvs
from rllib_masked_trading.envs.compiled_env.step import Arguments
from rllib_masked_trading.envs.cuda import CudaSource, to_device
from rllib_masked_trading.envs.source import Step

if not config.ENABLE_CUDASIM:
    from numba.cuda import extending
    from numba.cuda.typing import collections  # noqa: F401  (a named tuple's fields come first)

    declare_methods(extending)


class CudaEnvs(CudaSource, CompiledEnvs):
    def __init__(self, definition: Definition, count: int, seed: np.random.SeedSequence) -> None:
        super().__init__(definition, count, seed)
        self._upload(self.arguments[1:], count)
        words = self.arguments[0]
        self.arguments = (words.view(definition.slot), *self.arguments)
        self._starts = to_device(self._starts)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        self._launch(self._program.step.advance, actions, out)

    def _read(self, array: np.ndarray) -> np.ndarray:
        cuda.synchronize()
        self._twin(array).copy_to_host(array)
        return array

    def _write(self, array: np.ndarray) -> None:
        self._twin(array).copy_to_device(array)
        cuda.synchronize()

    def _twin(self, array: np.ndarray) -> "cuda.devicearray.DeviceNDArray":
        on_device = Arguments(*self.arguments)
        return on_device.tally if array is self._tally else on_device.words
