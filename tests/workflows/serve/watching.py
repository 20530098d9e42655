"""Watching a running server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from rllib_masked_trading.workflows.serve.server import APPLICATION
from tests.processes import wait_for


def status():
    from ray import serve

    return serve.status().applications[APPLICATION].status


def replicas():
    from ray.serve.context import _get_global_client

    application = _get_global_client().get_serve_details()["applications"][APPLICATION]
    (deployment,) = application["deployments"].values()
    return [replica["pid"] for replica in deployment["replicas"] if replica["state"] == "RUNNING"]


@contextmanager
def steady_load(client, body, clients=2):
    """Yields the list of responses that a few clients get until the block ends."""
    responses, done = [], threading.Event()

    def ask():
        while not done.wait(0.03):
            responses.append(client.post("/v1/act", json=body))

    with ThreadPoolExecutor(clients) as pool:
        tasks = [pool.submit(ask) for _ in range(clients)]
        try:
            wait_for(lambda: responses)
            yield responses
            seen = len(responses)
            wait_for(lambda: len(responses) > seen + 2 * clients)
        finally:
            done.set()
    for task in tasks:
        task.result()
