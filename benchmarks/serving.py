"""The server beside an empty Ray Serve deployment, then under load while a replica is killed and
the policy is swapped. Everything runs on loopback: `python -m benchmarks.serving [speed|faults]`.
"""

import asyncio
import itertools
import json
import os
import signal
import statistics
import sys
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks.common import table
from rllib_masked_trading import Policy, load_bars
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.market.arrays import ACCOUNT_FEATURES
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.policy.saved.manifest import NetworkSpec, trading_manifest
from rllib_masked_trading.workflows.serve.server import running_server
from rllib_masked_trading.workflows.serve.settings import MAX_ONGOING

SOURCE = "synthetic:random-walk?bars=4000"
RULES = {"min_hold_bars": 2, "stop_loss": 0.01, "take_profit": 0.02, "max_step": 1}
CLIENTS, SYMBOLS, ROUNDS = 16, 250, 5
JSON = {"content-type": "application/json"}


def make_policy(seed):
    """The default features (28 bars a request) and a 64×64 network, with random weights."""
    settings = MarketSettings.parse({"data": {"source": SOURCE}, "rules": RULES})
    dataset = prepare(settings.data)
    size = dataset.spec.window * dataset.spec.width + ACCOUNT_FEATURES
    rng, tensors = np.random.default_rng(seed), {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise([size, 64, 64, 5])):
        tensors[f"policy.{i}.weight"] = rng.normal(0, 0.2, (outputs, inputs)).astype(np.float32)
        tensors[f"policy.{i}.bias"] = np.zeros(outputs, np.float32)
    network = NetworkSpec(algorithm="ppo", observation_size=size, actions=5, activation="relu")
    return Policy(trading_manifest(network, settings, dataset), tensors), dataset


def make_requests(policy, dataset):
    """What a client would have sent on the last bars of a backtest, prices in full precision."""
    bars = load_bars(SOURCE).drop(columns=["symbol", "signal"])
    rows = bars.assign(timestamp=[t.isoformat() for t in bars["timestamp"]]).to_dict("records")
    accounts = run_policy(policy, dataset, "test").steps_frame()["account"].tolist()[-SYMBOLS:]
    ends = range(len(rows) - SYMBOLS + 1, len(rows) + 1)
    return [
        {"symbol": f"S{end}", "bars": rows[end - policy.lookback : end], "account": account}
        for end, account in zip(ends, accounts, strict=True)
    ]


async def post(session, url, body):
    async with session.post(url, data=body, headers=JSON, raise_for_status=True) as response:
        return await response.json()


async def latencies(urls, bodies):
    """Median seconds of a lone request to each URL, taking turns."""
    times = {url: [] for url in urls}
    async with aiohttp.ClientSession() as session:
        for body, url in itertools.product(bodies * 2, urls):
            start = time.perf_counter()
            await post(session, url, body)
            times[url].append(time.perf_counter() - start)
    return [statistics.median(times[url]) for url in urls]


async def rate(url, bodies, clients, seconds=2):
    """Answers a second, with `clients` requests always open."""
    start, bodies = time.perf_counter(), itertools.cycle(bodies)

    async def client():
        count = 0
        while time.perf_counter() < start + seconds:
            assert not (await post(session, url, next(bodies))).get("refused")
            count += 1
        return count

    async with aiohttp.ClientSession() as session:
        counts = await asyncio.gather(*(client() for _ in range(clients)))
    return sum(counts) / (time.perf_counter() - start)


def start_empty_deployment():
    """It reads the body and answers `{}`, under the server's own options."""
    from ray import serve

    @serve.deployment(max_ongoing_requests=MAX_ONGOING, logging_config={"enable_access_log": False})
    class Empty:
        async def __call__(self, request):
            await request.body()
            return {}

    serve.run(Empty.bind(), name="empty", route_prefix="/empty")


def speed(server, requests):
    from ray import serve

    start_empty_deployment()
    bodies = [json.dumps(request).encode() for request in requests]
    batch = [json.dumps({"requests": requests}).encode()]
    empty, act = f"{server.url}/empty", f"{server.url}/v1/act"
    floor, latency = asyncio.run(latencies([empty, act], bodies))
    loads = [(empty, bodies, CLIENTS), (act, bodies, CLIENTS), (f"{act}/batch", batch, 4)]
    rounds = [[asyncio.run(rate(*load)) for load in loads] for _ in range(ROUNDS)]
    serve.delete("empty")
    ceiling, single, batches = np.median(rounds, axis=0)
    many = batches * SYMBOLS
    rows = [["a lone request, median", ms(floor), ms(latency), f"{latency / floor:.2f}×"]]
    for name, value in {
        f"requests a second, {CLIENTS} clients": single,
        f"decisions a second, {SYMBOLS} symbols a request": many,
    }.items():
        rows.append([name, f"{ceiling:,.0f}", f"{value:,.0f}", f"{value / ceiling:.2f}×"])

    policy, request = server.policy, requests[-1]
    frame = load_bars(SOURCE).tail(policy.lookback)
    for name, bars in {"a list of dicts": request["bars"], "a DataFrame": frame}.items():
        calls = timeit.repeat(
            lambda b=bars: policy.act(b, request["account"]), number=1, repeat=999
        )
        rows.append([f"`Policy.act` on {name}, median", "", ms(statistics.median(calls)), ""])
    table(["", "empty deployment", "policy", "ratio"], rows)


def ms(seconds):
    return f"{seconds * 1e3:.2f} ms"


def replica_pid():
    import ray
    from ray.serve.context import _get_global_client

    details = ray.get(_get_global_client()._controller.get_serve_instance_details.remote())
    (deployment,) = details["applications"]["masked-trading"]["deployments"].values()
    return deployment["replicas"][0]["pid"]


def replicas_running():
    from ray import serve

    (deployment,) = serve.status().applications["masked-trading"].deployments.values()
    return deployment.replica_states.get("RUNNING", 0)


def kill_a_replica():
    os.kill(replica_pid(), signal.SIGKILL)
    for count in (1, 2):  # noticed, then replaced
        deadline = time.monotonic() + 90
        while replicas_running() != count and time.monotonic() < deadline:
            time.sleep(0.2)
        assert time.monotonic() < deadline, f"there were never {count} replicas"


async def under_load(server, requests, expected, event):
    """Counts of answers while `event` runs, and for a second on each side of it."""
    counts, failures, done = Counter(), Counter(), asyncio.Event()
    bodies = itertools.cycle(enumerate(json.dumps(request).encode() for request in requests))

    async def client():
        while not done.is_set():
            i, body = next(bodies)
            counts["requests"] += 1
            try:
                answer = await post(session, f"{server.url}/v1/act", body)
            except aiohttp.ClientError as error:
                failures[getattr(error, "status", "none")] += 1
            else:
                right = expected[answer["fingerprint"]][i]
                counts["wrong"] += (answer["action"], answer["scores"]) != right

    async with aiohttp.ClientSession() as session:
        clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
        try:
            await asyncio.sleep(1)
            start = time.perf_counter()
            await asyncio.to_thread(event)
            seconds = time.perf_counter() - start
            await asyncio.sleep(1)
        finally:
            done.set()
            await clients
    failed = ", ".join(f"{count} (status {status})" for status, count in failures.items())
    return [f"{seconds:.0f} s", f"{counts['requests']:,}", failed or 0, counts["wrong"]]


def faults(server, requests, other):
    expected = {
        policy.fingerprint: [(d.action, d.scores) for d in policy.act_many(requests)]
        for policy in (server.policy, Policy.load(other))
    }
    events = {
        "one of two replicas is killed, and replaced": kill_a_replica,
        "the policy is swapped": lambda: server.swap(other),
    }
    rows = [
        [name, *asyncio.run(under_load(server, requests, expected, event))]
        for name, event in events.items()
    ]
    table([f"under {CLIENTS} clients", "took", "requests", "failed", "wrong"], rows)


def main(parts):
    policy, dataset = make_policy(seed=0)
    requests = make_requests(policy, dataset)
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first"), Path(folder, "second")
        policy.save(first)
        make_policy(seed=1)[0].save(second)
        if "speed" in parts:
            with running_server(first, port=0) as server:
                speed(server, requests)
        if "faults" in parts:
            with running_server(first, port=0, replicas=2) as server:
                faults(server, requests, second)


if __name__ == "__main__":
    main(sys.argv[1:] or ["speed", "faults"])
