import gc
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.forking import forked_workers

# Two test files run at a time, and threads that spin for a busy core only slow both.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--cold-workers", action="store_true", help="start each Ray worker afresh")


def pytest_configure(config):
    if sys.platform == "linux" and not config.getoption("cold_workers"):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(forked_workers(stack.enter_context(pytest.MonkeyPatch.context())))


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all of torch and RLlib


@pytest.fixture(scope="module")
def ray_cluster():
    """A private Ray for one test module, with room for two runners and two learners."""
    from rllib_masked_trading.workflows.cluster import ray_session

    with ray_session(num_cpus=6, object_store_memory=500_000_000):
        yield


@pytest.fixture
def ray_folder():
    """For RAY_TMPDIR. Under pytest's own folders, Ray's socket paths would be too long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)
