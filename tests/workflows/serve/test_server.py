"""One real server, which the tests swap from policy to policy. They are ordered to swap seldom."""

import json
import os
import random
import re
import secrets
import selectors
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from hypothesis_jsonschema import from_schema
from jsonschema import Draft202012Validator, validate
from pydantic_core import to_jsonable_python

from rllib_masked_trading import trade
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.request.bar_window import MAX_BARS
from rllib_masked_trading.workflows.serve.server import APPLICATION, running_server
from rllib_masked_trading.workflows.serve.settings import (
    MAX_BODY_BYTES,
    MAX_ONGOING,
    MAX_REQUESTS,
    TOKEN_VARIABLE,
)
from tests.networks.policies import carrying_state, with_network
from tests.policies import random_policy
from tests.processes import closed_port, wait_for
from tests.serving import (
    COSTS,
    EVERY_RULE,
    backtest_requests,
    exchange_bars,
    fixed_policy,
    hourly,
    long_account,
    other_env_policy,
    strict_policy,
)
from tests.workflows.serve.fuzzing import check_on, damaged
from tests.workflows.serve.watching import replicas, status, steady_load

pytestmark = pytest.mark.ray

ROOT = Path(__file__).parents[3]
TOKEN = "a-token-for-these-tests"
QUEUE = 16
BARS = exchange_bars(400)


def short_policy():
    """A lookback of 2, so that generated requests are small."""
    data = {"source": BARS[["timestamp", "symbol", "close"]], "features": ["returns"], "window": 1}
    rules = EVERY_RULE | {"mask_function": None, "max_volume_share": None}
    sections = {"data": data, "account": COSTS, "rules": rules}
    return random_policy(sections, algorithm="a2c")


def recurrent_policy():
    policy, dataset = strict_policy(BARS, {"min_confidence": 0.25})
    return with_network(policy, "lstm")[0], dataset


POLICIES = {
    "ppo": lambda: strict_policy(BARS, forecaster=True),
    "c51": lambda: strict_policy(BARS, algorithm="dqn", dueling=True, atoms=11),
    "a2c": short_policy,
    "lstm": recurrent_policy,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """name: (folder, policy, dataset)"""
    made = {name: (tmp_path_factory.mktemp(name), *make()) for name, make in POLICIES.items()}
    for folder, policy, _ in made.values():
        policy.save(folder)
    return made


@pytest.fixture(scope="module")
def metrics_port():
    return closed_port()


@pytest.fixture(scope="module")
def server(saved, metrics_port):
    options = {"allow_imports": True, "max_queued": QUEUE, "cpus_per_replica": 0.25}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TOKEN_VARIABLE, TOKEN)
        patch.setenv("RAY_AUTH_TOKEN", os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32))
        with running_server(saved["ppo"][0], port=0, metrics_port=metrics_port, **options) as it:
            yield it


@pytest.fixture(scope="module")
def client(server):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def serving(server, saved, client):
    """Makes the server serve a policy; returns its backtest's steps and their requests."""

    def serve(name):
        folder, policy, dataset = saved[name]
        if client.get("/health").json()["fingerprint"] != policy.fingerprint:
            random.seed(0)  # as a training in this process does before each swap
            server.swap(folder)
        bars = BARS if name != "a2c" else BARS[["timestamp", "symbol", "close"]]
        return backtest_requests(policy, dataset, bars)

    return serve


def check_parity(client, server, steps, requests):
    answers = [client.post("/v1/act", json=request).json() for request in requests]
    assert [answer["action"] for answer in answers] == steps["action"].tolist()
    assert [answer["action_mask"] for answer in answers] == list(map(list, steps["action_mask"]))
    assert steps["action"].nunique() > 2
    assert answers == to_jsonable_python(server.policy.act_many(requests))  # scores, to the bit
    assert client.post("/v1/act/batch", json={"requests": requests}).json()["results"] == answers


def test_ppo_with_a_forecaster_gives_the_backtests_decisions(client, server, serving):
    check_parity(client, server, *serving("ppo"))


def test_describes_itself(client, server, serving):
    serving("ppo")
    about = client.get("/v1/policy").json()
    assert (about["lookback"], about["positions"]) == (28, COSTS["positions"])
    assert about["columns"] == ["timestamp", "open", "high", "low", "close", "volume", "signal"]
    assert about["rules"].items() >= EVERY_RULE.items()
    assert "/openapi.json" in client.get("/docs").text
    paths = client.get("/openapi.json").json()["paths"]
    for route in ("/v1/act", "/v1/act/batch"):
        schema = paths[route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        (example,) = schema["examples"]
        Draft202012Validator(schema).validate(example)
        answer = client.post(route, json=example).json()
        assert (answer["fingerprint"], answer.get("refused", 0)) == (server.policy.fingerprint, 0)


def test_needs_its_token(client, server):
    for header in ("", "Bearer wrong", f"Basic {TOKEN}"):
        assert client.get("/v1/policy", headers={"Authorization": header}).status_code == 401
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as anonymous:
        assert anonymous.post("/v1/act", json={}).status_code == 401
        assert anonymous.get("/health").json()["status"] == "ok"


def test_a_bad_request_names_its_field_and_fails_no_other(client, serving):
    steps, (good, *_) = serving("ppo")
    bars = good["bars"]
    faults = {
        "bars": {"bars": bars[1:]},
        "bars[1].timestamp": {"bars": bars[::-1]},
        "bars[27].timestamp": {"bars": [*bars[:-1], bars[-2]]},
        "bars.timestamp": {
            "bars": [bar | {"timestamp": 1.7e9 + 60 * i} for i, bar in enumerate(bars)]
        },
        "bars[0].close": {"bars": [bars[0] | {"close": float("nan")}, *bars[1:]]},
        "account.level": {"account": long_account(level=0.3)},
        "action_mask": {"action_mask": [0] * 6 + [1]},
        "rules.mask_function": {"bars": [bar | {"signal": 13} for bar in bars]},
        "acount": {"acount": {}},
    }
    bodies = [body for change in faults.values() for body in (good | change, good)] * 3
    with ThreadPoolExecutor(QUEUE) as pool:
        responses = list(pool.map(lambda b: client.post("/v1/act", content=json.dumps(b)), bodies))
    assert [response.status_code for response in responses] == [422, 200] * 3 * len(faults)
    answers = [response.json() for response in responses]
    assert [answer["field"] for answer in answers[::2]] == [*faults] * 3
    assert {answer["action"] for answer in answers[1::2]} == {steps["action"][0]}
    batch = client.post("/v1/act/batch", content=json.dumps({"requests": bodies})).json()
    assert (batch["results"], batch["refused"]) == (answers, 3 * len(faults))


def test_keeps_its_limits(client, serving):
    _, (good, *_) = serving("ppo")
    body = json.dumps(good).encode()
    assert client.post("/v1/act", content=body.ljust(MAX_BODY_BYTES)).status_code == 200
    assert client.post("/v1/act", content=body.ljust(MAX_BODY_BYTES + 1)).status_code == 413
    chunks = iter([body, b" " * MAX_BODY_BYTES])
    assert client.post("/v1/act", content=chunks).status_code == 413

    many = [good["bars"][0] | bar for bar in hourly(*[good["bars"][0]["close"]] * MAX_BARS)]
    assert client.post("/v1/act", json={"bars": many}).status_code == 200
    for route, content, field in [
        ("/v1/act", json.dumps({"bars": [good["bars"][0], *many]}), "bars"),
        ("/v1/act", json.dumps({"bars": {"timestamp": [0] * (MAX_BARS + 1)}}), "bars"),
        ("/v1/act/batch", json.dumps({"requests": [{}] * (MAX_REQUESTS + 1)}), "requests"),
        ("/v1/act", "[" * 100_000, "body"),
        ("/v1/act", b"\xff\xfe{}", "body"),
        ("/v1/act", '{"symbol": "\\ud800"}', "body"),
        ("/v1/observation", "", "body"),
    ]:
        response = client.post(route, content=content)
        assert (response.status_code, response.json()["field"]) == (422, field)


def uploading(server, length, start):
    """A connection that has sent the start of a body."""
    connection = socket.create_connection((server.host, server.port), timeout=60)
    head = f"POST /v1/act HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + start)
    return connection


def test_stalled_uploads_keep_nobody_waiting_and_time_out(client, server, serving):
    _, (good, *_) = serving("ppo")
    with ExitStack() as stack:
        count = 2 * (MAX_ONGOING + QUEUE)
        stalled = [stack.enter_context(uploading(server, 9, b"{")) for _ in range(count)]
        assert client.get("/health").status_code == 200  # a full queue would give 503
        assert client.post("/v1/act", json=good).status_code == 200
        oversized = stack.enter_context(uploading(server, MAX_BODY_BYTES + 1, b""))
        assert oversized.recv(12) == b"HTTP/1.1 413"
        for connection in stalled:
            answer = connection.makefile().read()  # the server closes it
            assert answer.startswith("HTTP/1.1 408") and "too slowly" in answer


def test_trading_through_the_server_ends_on_the_backtests_equity(server, serving, tmp_path):
    steps = serving("ppo")[0].set_index("timestamp")["equity"]
    settings = {"broker": "paper", "bars": BARS, "state": tmp_path}
    for time in steps.index[[0, 1, 60]]:
        done = trade(server.url, now=time + timedelta(hours=1), **settings)
        assert done.equity == pytest.approx(steps[time], rel=1e-9)
    assert steps[:61].nunique() > 10 and done.policy == server.policy.fingerprint
    assert TOKEN.encode() not in (tmp_path / "state.sqlite").read_bytes()


def test_exports_metrics_and_batches_what_waits(client, server, serving, metrics_port):
    _, (good, *_) = serving("ppo")
    client.post("/v1/act", json={})
    wanted = [
        rf'ray_masked_trading_{name}\S+{label}\S*fingerprint="{server.policy.fingerprint}"'
        for name, label in [("refusals", 'field="bars"'), ("decisions", ""), ("blocks", "")]
    ]

    def exported():
        with ThreadPoolExecutor(QUEUE) as pool:
            list(pool.map(lambda body: client.post("/v1/act", json=body), [good] * 3 * QUEUE))
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        text = client.get(f"http://127.0.0.1:{metrics_port}", headers=headers).text
        batches, lone = (
            sum(map(float, re.findall(rf"serve_actual_batch_size_{part}\S+ (\S+)", text)))
            for part in ("count", r'bucket\S+le="1.0"')
        )
        return batches > lone > 0 and all(re.search(line, text) for line in wanted) and text

    assert 'rule="max_leverage"' in wait_for(exported)


def test_a_bad_folder_leaves_the_old_policy_and_a_good_one_swaps_with_no_failure(
    client, server, saved, serving, tmp_path, monkeypatch
):
    _, (good, *_) = serving("ppo")
    old, new = saved["ppo"][1], saved["c51"][1]
    new.save(tmp_path / "cut")
    (tmp_path / "cut/weights.safetensors").write_bytes(b"half")
    monkeypatch.setitem(sys.modules, "here_only", SimpleNamespace(mask=print, __spec__=None))
    fixed_policy([0] * 5, rules={"mask_function": "here_only:mask"}).save(tmp_path / "local")
    with steady_load(client, good) as responses:
        for name, message in [("cut", "damaged"), ("local", "no replica could load.*here_only")]:
            with pytest.raises(UserError, match=message):
                server.swap(tmp_path / name)
            assert client.get("/health").json()["fingerprint"] == old.fingerprint
            assert status() == "RUNNING"
        server.swap(saved["c51"][0], max_replicas=2)
    assert {response.status_code for response in responses} == {200}
    expected = [to_jsonable_python(policy.act_many([good])[0]) for policy in (old, new)]
    answers = [response.json() for response in responses]
    assert all(answer in expected for answer in answers)
    assert [answers[0], answers[-1]] == expected


def test_dueling_c51_gives_the_backtests_decisions(client, server, serving):
    check_parity(client, server, *serving("c51"))


def test_a_full_queue_answers_503_and_load_adds_a_replica_that_survives_the_first(
    client, server, saved, serving
):
    _, (good, *_) = serving("c51")
    if not server.settings.max_replicas:
        server.swap(max_replicas=2)
    (first,) = replicas()
    manifest = saved["c51"][0] / "policy.json"
    hidden = manifest.rename(manifest.with_suffix(".away"))  # new replicas need no folder
    with ExitStack() as stack:
        stack.callback(hidden.rename, manifest)
        waiting = stack.enter_context(selectors.DefaultSelector())

        def ask():
            connection = stack.enter_context(uploading(server, 2, b"{}"))
            waiting.register(connection, selectors.EVENT_READ)

        os.kill(first, signal.SIGSTOP)
        stack.callback(os.kill, first, signal.SIGKILL)
        for _ in range(MAX_ONGOING + 2 * QUEUE):  # more than the replica and the queue hold
            ask()
        (first_answered, _), *_ = waiting.select(60)
        answer = first_answered.fileobj.recv(999).decode().lower()
        assert answer.startswith("http/1.1 503") and "retry-after: 1" in answer
        wait_for(lambda: len(replicas()) == 2 or ask())  # they time out, so keep them coming
    wait_for(lambda: first not in replicas())
    answers = [client.post("/v1/act", json=good).json() for _ in range(10)]
    assert answers == to_jsonable_python(server.policy.act_many([good] * 10))


def test_an_lstm_gives_the_backtests_decisions_to_a_client_that_keeps_its_state(
    client, server, serving
):
    steps, requests = serving("lstm")
    answers = carrying_state(lambda body: client.post("/v1/act", json=body).json(), requests)
    assert [answer["action"] for answer in answers] == steps["action"].tolist()
    assert steps["action"].nunique() > 1
    own = carrying_state(lambda body: to_jsonable_python(server.policy.act(**body)), requests)
    assert answers == own  # scores and states, to the bit
    assert len(answers[0]["state"]) == client.get("/v1/policy").json()["state_size"] + 5


def test_a2c_on_closes_alone_gives_the_backtests_decisions(client, server, serving):
    check_parity(client, server, *serving("a2c"))


@pytest.mark.parametrize("route", ["/v1/act", "/v1/act/batch", "/v1/observation"])
def test_no_input_gives_a_500_or_an_illegal_action(client, serving, route):
    serving("a2c")
    document = client.get("/openapi.json").json()
    operation = document["paths"][route]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    mask = [1, 0, 1, 1, 0, 1, 1]
    act = {"bars": hourly(100, 101), "account": long_account(bars_held=5), "action_mask": mask}
    columns = {name: [bar[name] for bar in act["bars"]] for name in ("timestamp", "close")}
    sound = {
        "/v1/act": act,
        "/v1/act/batch": {"requests": [act, act | {"bars": columns | {"can_sell": [1, 1]}}]},
        "/v1/observation": {"observation": [0.5, 1, 0, 0], "action_mask": mask},
    }[route]
    validate(sound, schema)
    decided = []

    def check(body):
        response = client.post(route, content=json.dumps(body))
        assert response.status_code in (200, 422), response.text
        declared = operation["responses"][str(response.status_code)]["content"]
        answer = response.json()
        Draft202012Validator(document | declared["application/json"]["schema"]).validate(answer)
        asked = body["requests"] if "results" in answer else [body]
        for request, result in zip(asked, answer.get("results", [answer]), strict=True):
            if "action" in result:
                assert result["action_mask"][result["action"]]
                assert (request.get("action_mask") or [1] * 7)[result["action"]]
                assert sum(result["scores"]) == pytest.approx(1)
            else:
                assert result["detail"].startswith(result["field"])
            decided.append("action" in result)

    if "requests" in schema["properties"]:  # drawing long lists of them takes many seconds
        schema["properties"]["requests"]["maxItems"] = 2
    check_on(from_schema(schema), 10, check)
    check_on(damaged(sound), 120, check)
    assert set(decided) == {True, False}


def test_the_serve_config_deploys_another_envs_policy_and_survives_a_bad_folder(
    client, server, tmp_path
):
    """What `serve deploy` does once the dashboard has received the file."""
    from ray import serve
    from ray.serve.context import _get_global_client
    from ray.serve.schema import ServeDeploySchema

    def deploy(folder, outcome):
        config = yaml.safe_load((ROOT / "cluster/serve.yaml").read_text())
        (application,) = config["applications"]
        application["args"]["policy"] = str(folder)
        _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
        wait_for(lambda: status() == outcome)

    other_env_policy().save(tmp_path / "good")
    fixed_policy([0] * 5, rules={"mask_function": "os:getcwd"}).save(tmp_path / "importing")
    deploy(tmp_path / "good", "RUNNING")
    deploy(tmp_path / "importing", "DEPLOY_FAILED")
    assert "allow_imports" in serve.status().applications[APPLICATION].message

    body = {"observation": [9, 1, 2], "action_mask": [False, True, True]}
    answer = client.post("/v1/observation", json=body).json()
    assert (answer["action"], answer["fingerprint"]) == (2, other_env_policy().fingerprint)
    refusal = client.post("/v1/act", json={"bars": hourly(1, 1)})
    assert refusal.status_code == 422 and "/v1/observation" in refusal.text
