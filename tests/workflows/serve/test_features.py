"""The routes, for policies that need a context, a long lookback or every symbol."""

from collections import Counter

import pandas as pd
from fastapi.testclient import TestClient
from jsonschema import Draft202012Validator

from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.workflows.serve import answers, routes
from tests.data.features.markets import NEW_YORK, days, panel, session_hours, walk
from tests.policies import random_policy

BARS = panel(session_hours(60))
INDEX = walk(days(90, "2023-01-02"), seed=5).drop(columns="symbol")


def client_of(policy):
    async def batched(body):
        assert not policy.observer.ranks
        return answers.decide(policy, [body])[0]

    return TestClient(routes.make_api(policy, batched, Counter()))


def rows(frame):
    return frame.astype({"timestamp": str}).to_dict("records")


def test_a_batch_with_one_context_gives_the_backtests_decisions():
    features = [
        {"name": "momentum", "bars": 5, "rank": True},
        {"name": "returns", "interval": "1d"},
        {"name": "range", "interval": "1w"},
        {"name": "atr", "bars": 1, "of": "index"},
    ]
    data = {"source": BARS, "features": features, "context": {"index": INDEX}, "timezone": NEW_YORK}
    policy, dataset = random_policy({"data": data})
    client, steps = client_of(policy), run_policy(policy, dataset, "test").steps_frame()
    for time, now in list(steps.groupby("timestamp"))[::4]:
        past = BARS[BARS["timestamp"] <= time].groupby("symbol").tail(policy.lookback)
        requests = [
            {"symbol": symbol, "bars": rows(own), "account": account}
            for (symbol, own), account in zip(past.groupby("symbol"), now["account"], strict=True)
        ]
        body = {"requests": requests, "context": {"index": rows(INDEX)}}
        results = client.post("/v1/act/batch", json=body).json()["results"]
        assert [result["action"] for result in results] == list(now["action"])
    alone = client.post("/v1/act", json=requests[0] | {"context": body["context"]})
    assert alone.status_code == 422 and "every symbol" in alone.json()["detail"]

    described = client.get("/openapi.json").json()["paths"]["/v1/act/batch"]["post"]
    schema = described["requestBody"]["content"]["application/json"]["schema"]
    for accepted in (body, *schema["examples"]):
        Draft202012Validator(schema).validate(accepted)
        assert client.post("/v1/act/batch", json=accepted).json()["refused"] == 0


def test_the_limit_on_bars_follows_the_lookback():
    bars = walk(pd.date_range("2020", periods=5000, freq="h", tz="UTC"))
    features = [{"name": "momentum", "bars": 2200}]
    client = client_of(random_policy({"data": {"source": bars, "features": features}})[0])
    assert client.get("/v1/policy").json()["limits"]["bars"] == 4416
    for count, status in ((2207, 422), (2208, 200), (4416, 200), (4417, 422)):
        assert client.post("/v1/act", json={"bars": rows(bars[:count])}).status_code == status
