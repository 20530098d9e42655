"""The decision log and its replay, through the routes of replicas in this process."""

import json
import resource
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from typer.testing import CliRunner

from rllib_masked_trading import UserError, replay_log
from rllib_masked_trading.cli import app
from rllib_masked_trading.masking.actions import ActionLayout
from rllib_masked_trading.workflows.serve import answers, routes
from rllib_masked_trading.workflows.serve.access import Access, Guard
from rllib_masked_trading.workflows.serve.log import DecisionLog
from rllib_masked_trading.workflows.serve.settings import digest
from tests.live import books as book
from tests.serving import env_policy, fixed_policy, hourly

TOKEN = "0123456789abcdef" * 4
COSTS = {"fee_bps": 0, "slippage_bps": 0, "borrow_rate": 0}
LONG, FLAT = (fixed_policy(v, account=COSTS) for v in ([0, 0, 0, 5, 0], [0, 0, 5, 0, 0]))
ASK = {"bars": hourly(100, 100)}


def replica(policy, folder, tally=None):
    async def batched(body):
        return answers.decide(policy, [body])[0]

    tally = Counter() if tally is None else tally
    api = routes.make_api(policy, batched, tally, DecisionLog(folder, policy))
    api.add_middleware(Guard, Access(digest(TOKEN.encode()), False))
    return TestClient(api, headers={"Authorization": f"Bearer {TOKEN}"})


def lines(folder):
    files = sorted(folder.glob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def test_a_line_has_the_request_the_answer_the_fingerprint_and_the_time(tmp_path):
    client, before = replica(LONG, tmp_path), pd.Timestamp.now("UTC")
    bodies = {
        "/v1/act": ASK,
        "/v1/act/batch": {"requests": [ASK, {}, ASK]},
        "/v1/observation": {"observation": [0] * 4, "action_mask": [1] * 5},
        "/v1/book": ASK,
    }
    got = [client.post(route, content=json.dumps(body, indent=1)) for route, body in bodies.items()]
    client.post("/v1/act", content=b'{"cut\n')
    *logged, last = lines(tmp_path)
    for line, (route, body), response in zip(logged, bodies.items(), got, strict=True):
        assert before <= pd.Timestamp(line.pop("time")) <= pd.Timestamp.now("UTC")
        assert line == {
            **{"format_version": 2, "route": route, "status": response.status_code, "lost": 0},
            **{"fingerprint": LONG.fingerprint, "request": body, "answer": response.json()},
        }
    assert (last["request"], last["status"]) == (None, 422)
    replay = replay_log(tmp_path)
    assert (replay.decisions, replay.differences, replay.refused) == ({LONG.fingerprint: 4}, [], 3)


@pytest.mark.parametrize("actions", [Discrete(5), MultiDiscrete([2, 3])])
def test_a_sampled_batch_replays_with_the_seed_that_the_server_chose(tmp_path, actions):
    client = replica(env_policy(Box(-1, 1, (3,)), ActionLayout(actions)), tmp_path)
    good = {"observation": [0, 0, 0], "action_mask": [1] * 5}
    for seed in ({}, {"seed": 0}, {"seed": None}, {"seed": 2**64 - 1}):
        body = {"requests": [good, {}, *[good] * 29], "sample": True, **seed}
        results = client.post("/v1/act/batch", json=body).json()["results"]
        assert len({str(result["action"]) for result in results[2:]}) > 1
    replay = replay_log(tmp_path)
    assert (sum(replay.decisions.values()), replay.differences, replay.refused) == (120, [], 4)
    (file,) = tmp_path.glob("*.jsonl")
    file.write_text(file.read_text().replace('"seed":0', '"seed":1'))
    assert {line.split(", ")[1] for line in replay_log(tmp_path).differences} == {"line 2"}


def test_no_token_is_logged_even_from_a_body(tmp_path):
    client = replica(LONG, tmp_path)
    client.post(f"/v1/act?token={TOKEN}", json=ASK | {"symbol": TOKEN})
    client.post("/v1/act", json=ASK | {"account": {"cash": TOKEN, "quantity": 0}})
    client.post("/v1/act", json=ASK, headers={"Authorization": "Bearer a-wrong-secret"})
    text = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert len(lines(tmp_path)) == 2 and b"[token]" in text
    assert TOKEN[:16].encode() not in text and b"secret" not in text


def test_replicas_a_swap_and_a_crash_replay_against_the_policy_that_answered(tmp_path):
    def ask(client):
        return [client.post("/v1/act", json=ASK) for _ in range(5)]

    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, [replica(policy, tmp_path) for policy in (LONG, LONG, LONG, FLAT)]))
    crashed = next(f for f in tmp_path.glob("*.jsonl") if LONG.fingerprint in f.read_text())
    crashed.write_bytes(crashed.read_bytes()[:-40])
    ask(replica(LONG, tmp_path))
    replay = replay_log(tmp_path)
    assert replay.decisions == {LONG.fingerprint: 19, FLAT.fingerprint: 5}
    assert (replay.differences, replay.unreadable) == ([], [f"{crashed.name}, line 5"])
    assert sum(replay_log(crashed).decisions.values()) == 4
    assert len(replay_log(tmp_path, FLAT).differences) == 19

    shutil.rmtree(tmp_path / "policies" / FLAT.fingerprint)
    with pytest.raises(UserError, match=f"answered by policy {FLAT.fingerprint}"):
        replay_log(tmp_path)


def test_the_command_exits_1_for_an_answer_that_the_policy_does_not_give(tmp_path):
    replica(LONG, tmp_path).post("/v1/act", json=ASK)
    (file,) = tmp_path.glob("*.jsonl")
    assert CliRunner().invoke(app, ["replay", str(tmp_path)]).exit_code == 0
    file.write_text(file.read_text().replace('"quantity":500.0', '"quantity":501.0'))
    result = CliRunner().invoke(app, ["replay", str(tmp_path)])
    assert result.exit_code == 1 and f"{file.name}, line 1: order was" in result.output
    file.write_text(file.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(UserError, match="format version 3"):
        replay_log(tmp_path)
    with pytest.raises(UserError, match="holds no decision log"):
        replay_log(tmp_path / "policies")


@contextmanager
def room_for(size):
    """The kernel then cuts a write short, and refuses the next, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_costs_no_decision_and_the_client_and_the_replay_are_told(tmp_path):
    client = replica(LONG, tmp_path, tally := Counter())
    LONG.act(**ASK)  # compiled code is cached in files too
    with room_for(10):  # not even for the policy
        first = client.post("/v1/act", json=ASK).json()
    usual = client.post("/v1/act", json=ASK).json()
    (file,) = tmp_path.glob("*.jsonl")
    with room_for(file.stat().st_size + 50):
        (second,) = client.post("/v1/act/batch", json={"requests": [ASK]}).json()["results"]
    assert client.post("/v1/act", json=ASK).json() == usual
    assert first == second == usual | {"warnings": ["the decision log lacks this: File too large"]}
    replay = replay_log(tmp_path)
    assert (sum(replay.decisions.values()), replay.lost, replay.unreadable) == (2, 2, [])
    assert tally["unlogged", "/v1/act"] == 1 and "could not log 2" in str(replay)


@pytest.fixture
def traded(tmp_path):
    """500 shares are wanted. None fill in the first bar, and 200 in the second, at 100.1 and for
    a fee of 4. After the third, no request comes for a bar."""
    bars, client = hourly(100, 100, 100, 102, 102, 102, 102), replica(LONG, tmp_path / "log")
    bars = [bar | {"open": 100} for bar in bars]
    flat, part = {"cash": 1e5, "quantity": 0}, {"cash": 1e5 - 20_024, "quantity": 200}
    for now, account in ((1, flat), (2, flat), (2, flat), (3, part), (5, part)):
        window = pd.DataFrame(bars[: now + 1]).to_dict("list")
        client.post("/v1/act", json={"symbol": "ABC", "bars": window, "account": account})
    return tmp_path / "log"


def test_fills_are_read_from_the_accounts(traded):
    replay = replay_log(traded)
    table = replay.fills[["quantity", "backtest_quantity", "price", "cost_bps"]].fillna(-1)
    assert table.to_numpy().round(6).tolist() == [[0, 500, -1, -1], [200, 500, 100.12, 12]]
    assert (replay.bars, replay.gaps) == (2, 1)
    assert "1 not filled, 1 filled in part" in str(replay) and "12.00 bps worse" in str(replay)


@pytest.mark.parametrize(("close", "quantity", "cash"), [(50, 1000, 50_000), (99, 500, 50_500)])
def test_a_split_or_a_dividend_that_restates_the_bars_is_no_fill(tmp_path, close, quantity, cash):
    client = replica(LONG, tmp_path)
    client.post("/v1/act", json=ASK | {"account": {"cash": 50_000, "quantity": 500}})
    after = {"bars": hourly(close, close, close), "account": {"cash": cash, "quantity": quantity}}
    client.post("/v1/act", json=after)
    replay = replay_log(tmp_path)
    assert (replay.bars, len(replay.fills)) == (1, 0)


@pytest.mark.parametrize("restated", [False, True])
@pytest.mark.parametrize(("close", "quantity", "cash"), [(66, 751, 50_033), (99, 501, 50_501)])
def test_nor_is_one_at_traded_prices(tmp_path, restated, close, quantity, cash):
    """A 3-for-2 split of 501 shares, or a dividend of 1, where a stop is just below the close."""
    first, factor = (99, 1.5) if close == 66 else (100, 100 / 99)
    source = pd.DataFrame(hourly(*[100, 101] * 100)).assign(adj_close=lambda bars: bars["close"])
    sections = {
        "data": {"source": source, "features": ["returns"], "window": 1},
        "account": COSTS | {"traded_prices": True},
        "rules": {"lot_size": 1, "stop_loss": 0.005},
    }
    client = replica(fixed_policy([0, 0, 0, 5, 0], **sections), tmp_path)
    bars = [bar | {"adj_close": first} for bar in hourly(first, first)]
    held = {"cash": 50_000, "quantity": 501, "entry_price": first}
    client.post("/v1/act", json={"bars": bars, "account": held})
    adjusted = first / factor if restated else first
    bars = [bar | {"adj_close": adjusted} for bar in [*bars, hourly(1, 1, close)[-1]]]
    held = {"cash": cash, "quantity": quantity, "entry_price": close}
    client.post("/v1/act", json={"bars": bars, "account": held})
    replay = replay_log(tmp_path)
    assert (replay.bars, len(replay.fills)) == (1, 0)


def test_no_fill_counts_for_another_symbol(tmp_path):
    bars = hourly(100, 100, 100)
    for folder, symbols in (("two", "AB"), ("unnamed", [None])):
        client = replica(LONG, tmp_path / folder)
        for now in (2, 3):
            asked = {"bars": bars[:now], "account": {"cash": 1e5, "quantity": 0}}
            client.post(
                "/v1/act/batch", json={"requests": [asked | {"symbol": s} for s in symbols]}
            )
    columns = {"symbol": ["A", "B"], "side": ["Sell short", "buy"], "price": [100, None]}
    fills = pd.DataFrame({"timestamp": bars[2]["timestamp"], "quantity": [5, 0], **columns})
    assert replay_log(tmp_path / "two", fills=fills).fills["quantity"].tolist() == [-5, 0]
    with pytest.raises(UserError, match="several symbols"):
        replay_log(tmp_path / "two", fills=fills.drop(columns="symbol"))
    with pytest.raises(UserError, match="name no symbol"):
        replay_log(tmp_path / "unnamed", fills=fills)


def test_a_file_that_is_no_log_does_not_pass(tmp_path):
    (tmp_path / "fills.csv").write_text("timestamp,quantity,price\n")
    with pytest.raises(UserError, match="no line of a decision log"):
        replay_log(tmp_path / "fills.csv")


def test_a_brokers_file_gives_the_shortfall(traded, tmp_path):
    (tmp_path / "fills.csv").write_text(
        "\ufeffDate/Time;Symbol;Side;Qty;Price;Commission\n"
        "2024-01-02 03:00:01;ABC;BUY;150;100,1;-3\n2024-01-02 03:59:00;ABC;BUY;50;100,1;-1\n"
        "2024-01-02 03:30:00;XYZ;SELL;7;5,5;-1\n"
    )
    out = tmp_path / "compared.parquet"
    flags = ["--fills", str(tmp_path / "fills.csv"), "--out", str(out)]
    result = CliRunner().invoke(app, ["replay", str(traded), *flags])
    assert "1 of the broker's fills" in result.output
    # 300 shares missed a rise of 2, and the rest cost 0.12 more each.
    assert pd.read_parquet(out)["shortfall"].tolist() == pytest.approx([0, 624])
    with pytest.raises(UserError, match="needs the header timestamp,quantity,price"):
        replay_log(traded, fills=pd.DataFrame({"timestamp": ["2024-01-02"], "price": [1.0]}))


def test_a_book_that_filled_as_its_backtest_has_no_difference(tmp_path):
    bars = book.ragged()
    policy, _ = book.made(bars, stop_loss=0.03)
    client, times = replica(policy, tmp_path), sorted(set(bars["timestamp"]))[10:30]
    bars = bars[bars["timestamp"] <= times[-1]]
    list(book.trade_live(policy, bars, times, lambda r: client.post("/v1/book", json=r).json()))
    replay = replay_log(tmp_path)
    assert (replay.differences, replay.bars, replay.gaps) == ([], 19, 0)
    assert replay.fills["quantity"].astype(bool).sum() > 5
    assert replay.fills["quantity"].tolist() == pytest.approx(replay.fills["backtest_quantity"])
