import gc
import importlib.util
import inspect
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from rllib_masked_trading.workflows.startup import prepare_process
from tests.forking import forked_workers

# Two test files run at a time, and threads that spin for a busy core only slow both.
os.environ.setdefault("OMP_NUM_THREADS", "1")
prepare_process()

RAY_FIXTURES = {"ray_cluster", "ray_folder", "two_cpus"}
LONGEST = ("tests/cluster/", "tests/workflows/sweep/", "tests/workflows/serve/")


def pytest_addoption(parser):
    parser.addoption("--cold-workers", action="store_true", help="start each Ray worker afresh")
    parser.addoption("--no-ray", action="store_true", help="leave out the tests that need Ray")


def pytest_configure(config):
    stack = ExitStack()
    config.add_cleanup(stack.close)
    patch = stack.enter_context(pytest.MonkeyPatch.context())
    if not importlib.util.find_spec("ray"):  # the GPU's tests need none
        return
    if config.getoption("no_ray"):  # for those that nothing marks
        patch.setattr("ray._private.node.Node.__init__", lambda *_, **__: pytest.skip("needs Ray"))
    elif sys.platform == "linux" and not config.getoption("cold_workers"):
        stack.enter_context(forked_workers(patch))


def needs_ray(item):
    return bool(RAY_FIXTURES.intersection(item.fixturenames) or item.get_closest_marker("ray"))


def pytest_collection_modifyitems(config, items):
    """Long files go first, so that the short ones even out the ends of xdist's processes."""
    with_ray = {item.path for item in items if needs_ray(item)}

    def rank(item):
        longest = (i for i, start in enumerate(LONGEST) if item.nodeid.startswith(start))
        return next(longest, len(LONGEST)), item.path not in with_ray

    items.sort(key=rank)
    if config.getoption("no_ray"):
        config.hook.pytest_deselected(items=[item for item in items if needs_ray(item)])
        items[:] = [item for item in items if not needs_ray(item)]


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all of torch and RLlib


@pytest.fixture(autouse=True)
def seeded():
    """The same draws whichever tests ran before. Not Python's own, from which Ray picks ports."""
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def quick_connectors():
    """Each connector looks up the source of all of pytest's stack, to read its caller's frame."""

    def stack():
        return [None, SimpleNamespace(frame=inspect.currentframe().f_back.f_back)]

    if connectors := sys.modules.get("ray.rllib.connectors.connector_v2"):
        connectors.inspect = SimpleNamespace(stack=stack, getargvalues=inspect.getargvalues)


@pytest.fixture(scope="module", autouse=True)
def no_ray_left_running():
    """RLlib starts one by itself at times, and the next module would join that."""
    yield
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        sys.modules["ray"].shutdown()


@pytest.fixture(scope="module")
def ray_cluster():
    """A private Ray for one test module, with room for two runners and two learners."""
    from rllib_masked_trading.workflows.cluster import ray_session

    with ray_session(num_cpus=6, object_store_memory=500_000_000):
        yield
        gc.collect()  # Ray Data's iterators call Ray when they are freed


@pytest.fixture(scope="module")
def two_cpus():
    """The same with room for two trials, since each further one would start an actor."""
    from rllib_masked_trading.workflows.cluster import ray_session

    with ray_session(num_cpus=2):
        yield


@pytest.fixture
def ray_folder():
    """For RAY_TMPDIR. Under pytest's own folders, Ray's socket paths would be too long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)
