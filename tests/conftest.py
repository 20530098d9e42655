import pytest


@pytest.fixture(scope="module")
def ray_cluster():
    """A local Ray for one test module, with room for two runners and two learners."""
    import ray

    ray.init(num_cpus=6, include_dashboard=False, object_store_memory=500_000_000)
    yield
    ray.shutdown()
