"""The process that compiles ahead is silent, so nothing else would show that it had broken."""

import os
import subprocess
import sys

import pytest

from rllib_masked_trading.learning import optimizer
from rllib_masked_trading.workflows.precompile import compile_ahead


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "dqn"])
def test_compiling_ahead_gets_as_far_as_a_compiled_gradient_step(algorithm, monkeypatch):
    steps = []
    monkeypatch.setattr(optimizer, "adam_step", lambda *given: steps.append(given))
    compile_ahead("random-walk", f"algorithm.name={algorithm}")
    assert steps


WORKERS = """
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
from numba.core.event import install_recorder

from rllib_masked_trading.learning.peers import Peers
from rllib_masked_trading.plugin.distributed.links import link_over
from rllib_masked_trading.workflows.precompile import compile_exchange


class Pair(Peers):
    count = 2

    def __init__(self, connection):
        self.link = link_over(connection, timedelta(seconds=60))

    def reduce(self, values, *_):
        self.link.swap(values, np.empty_like(values))


def work(connection):
    Pair(connection).average(np.ones(9, np.float32), 3)


compile_exchange()
with install_recorder("numba:compile") as compilations, ThreadPoolExecutor(2) as pool:
    list(pool.map(work, socket.socketpair()))
assert not compilations.buffer
"""


@pytest.mark.slowest
def test_workers_have_nothing_left_to_compile(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", WORKERS], env=environment, capture_output=True)
    assert not done.returncode, done.stderr.decode()
