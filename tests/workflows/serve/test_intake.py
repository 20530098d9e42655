"""The intake alone, called as ASGI. tests/workflows/serve/test_server.py has it in a real proxy."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from rllib_masked_trading.workflows.serve import intake
from rllib_masked_trading.workflows.serve.settings import MAX_BODY_BYTES, SMALL_BODY_BYTES


async def echo(scope, receive, send):
    await Response(await Request(scope, receive).body())(scope, receive, send)


async def post(app, *chunks, stall=False, path="/v1/act"):
    sent, left = [], list(chunks)

    async def receive():
        if not left:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": left.pop(0), "more_body": stall or bool(left)}

    async def send(message):
        sent.append(message)

    await app({"type": "http", "method": "POST", "path": path, "headers": []}, receive, send)
    return sent[0]["status"], sent[1]["body"]


def test_stalled_large_bodies_keep_out_only_other_large_ones_and_only_until_they_time_out(
    monkeypatch,
):
    monkeypatch.setattr(intake, "BODY_SECONDS", 0)
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", SMALL_BODY_BYTES * 3 // 2)
    app, large = intake.Intake(echo), bytes(SMALL_BODY_BYTES + 1)

    async def three():
        stalled = asyncio.create_task(post(app, large, stall=True))
        await asyncio.sleep(0)
        assert (await post(app, large))[0] == 503
        assert await post(app, b"a", large[2:]) == (200, b"a" + large[2:])
        assert (await stalled)[0] == 408
        assert await post(app, large) == (200, large)

    asyncio.run(three())


def test_another_applications_uploads_are_left_alone():
    app, huge = intake.Intake(echo), bytes(MAX_BODY_BYTES + 1)
    assert asyncio.run(post(app, huge))[0] == 413
    assert asyncio.run(post(app, huge, path="/upload")) == (200, huge)
