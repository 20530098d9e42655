"""The HTTP routes. Bodies are parsed once, by pydantic's JSON reader, and checked by `Policy`."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect

from rllib_masked_trading.market.settings.book import MAX_NAMES
from rllib_masked_trading.policy.decide.decision import (
    BookDecision,
    Choice,
    CompositeChoice,
    Decision,
)
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.workflows.serve import answers, schema
from rllib_masked_trading.workflows.serve.access import TOKEN
from rllib_masked_trading.workflows.serve.answers import Answer, Result
from rllib_masked_trading.workflows.serve.log import DecisionLog
from rllib_masked_trading.workflows.serve.schema import BatchAnswer, ChoiceBatch, Health, Problem
from rllib_masked_trading.workflows.serve.settings import (
    ACT,
    BATCH,
    BOOK,
    MAX_BODY_BYTES,
    MAX_REQUESTS,
    OBSERVATION,
)

Tally = Counter[tuple[str, str]]  # by metric and label

PARTS = ("bars", "account", "book", "action_mask", "observation", "state", "rules", "context")
DESCRIPTIONS = {
    ACT: "Decide for one symbol at the close of its last bar.",
    BATCH: "Decide for many at once. A bad request gets a problem in its place and harms no other.",
    BOOK: "Decide for all of a book's names, at the close of their latest bar.",
    OBSERVATION: "The greedy legal action for an observation and a mask, as the env gives them.",
}
PROBLEMS: dict[int | str, dict[str, Any]] = {
    401: {"model": Problem, "description": "The token is missing or wrong."},
    403: {"model": Problem, "description": "The server answers only its own machine."},
    408: {"model": Problem, "description": "The body came too slowly."},
    413: {"model": Problem, "description": f"The body is over {MAX_BODY_BYTES:,} bytes."},
    422: {"model": Problem, "description": "The request cannot be decided."},
    503: {"description": "The queue is full. Nothing is stored, so it is safe to ask again."},
}


def make_api(
    policy: Policy,
    batched: Callable[[object], Awaitable[Result]],
    tally: Tally,
    log: DecisionLog | None = None,
) -> FastAPI:
    """`batched` passes one request to `answers.decide`, with whichever others are waiting."""
    api = FastAPI(title="Masked trading", version="1", redoc_url=None)
    bodies = schema.request_schemas(policy)
    limits: dict[str, Any] = {"body_bytes": MAX_BODY_BYTES, "bars": answers.most_bars(policy)}
    limits |= {"requests": MAX_REQUESTS, **({"names": MAX_NAMES} if policy.manifest.book else {})}
    limits |= policy.freshness.model_dump(exclude_defaults=True)
    ranks = bool(policy.manifest.features and policy.observer.ranks)

    async def answer(route: str, body: object) -> Answer:
        # Requests that merely wait together must not be ranked against each other.
        if route == ACT and not ranks:
            return answers.decided(await batched(body))
        return answers.ANSWERS[route](policy, body)

    def post(route: str, name: str, kind: type) -> None:
        async def respond(request: Request) -> Response:
            sent = b"null"
            result: Answer | Problem
            try:
                body = await _read(request)
                sent = await request.body()
                result = await answer(route, body)
            except InputError as error:
                result = Problem(str(error), error.field)
            _count(tally, result)
            status = 422 if isinstance(result, Problem) else 200
            content = answers.as_json(result)
            try:
                if log:
                    log.write(route, sent, status, content, request.scope.get(TOKEN, ""))
            except OSError as error:  # a full disk must not keep a client from its exit
                tally["unlogged", route] += 1
                content = _warned(route, content, f"the decision log lacks this: {error.strerror}")
            return Response(content, status, media_type="application/json")

        body = {"required": True, "content": {"application/json": {"schema": bodies.get(route)}}}
        api.post(
            route,
            name=name,
            description=DESCRIPTIONS[route],
            response_model=kind,
            responses=PROBLEMS,
            include_in_schema=route in bodies,
            openapi_extra={"requestBody": body, "security": [{"token": []}, {}]},
        )(respond)

    post(ACT, "act", Decision)
    post(BATCH, "act_for_many", BatchAnswer if policy.manifest.features else ChoiceBatch)
    post(BOOK, "act_for_book", BookDecision)
    is_flat = policy.interface.layout.is_flat
    post(OBSERVATION, "act_on_observation", Choice if is_flat else CompositeChoice)

    @api.get("/v1/policy", openapi_extra={"security": [{"token": []}, {}]})
    async def describe() -> dict[str, Any]:
        """What the policy needs, its positions and rules, and the server's limits."""
        return policy.describe() | {"limits": limits}

    @api.get("/health")
    async def health() -> Health:
        """Answered by a replica that has loaded the policy."""
        return Health("ok", policy.fingerprint)

    api.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return api


async def _read(request: Request) -> object:
    try:
        return from_json(await request.body())
    except ClientDisconnect:
        raise InputError("body", "ended early") from None
    except ValueError as error:
        raise InputError("body", f"is not JSON: {error}") from None


def _warned(route: str, content: bytes, warning: str) -> bytes:
    answer = from_json(content)
    for decision in answers.parts(route, answer).values():
        decision.setdefault("warnings", []).append(warning)
    return to_json(answer)


def _count(tally: Tally, answer: Answer | Problem) -> None:
    results: Iterable[Choice | Problem]
    if isinstance(answer, BookDecision):
        results = answer.decisions.values()
    else:
        results = answer.results if isinstance(answer, BatchAnswer) else [answer]
    for result in results:
        if isinstance(result, Problem):
            # A client's own text must not become a label: each costs the exporter memory.
            tally["refusals", next(filter(str(result.field).startswith, PARTS), "body")] += 1
        elif isinstance(result, Decision):
            tally["decisions", "gated" if result.gate == "held" else result.order.side] += 1
            for rule in {rule for blocked in result.blocked for rule in blocked.rules}:
                tally["blocks", rule] += 1
        else:
            tally["decisions", "observation"] += 1
