"""A policy's routes, with no Ray."""

from collections import Counter

from fastapi.testclient import TestClient

from rllib_masked_trading.workflows.serve import answers, routes


def client_of(policy):
    async def batched(body):
        return answers.decide(policy, [body])[0]

    return TestClient(routes.make_api(policy, batched, Counter()))
