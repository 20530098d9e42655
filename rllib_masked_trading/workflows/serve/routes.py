"""The HTTP routes. Bodies are parsed once, by pydantic's JSON reader, and checked by `Policy`."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import TypeAdapter
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from rllib_masked_trading.market.book_settings import MAX_NAMES
from rllib_masked_trading.policy import book_acting
from rllib_masked_trading.policy.book_acting import BookDecision
from rllib_masked_trading.policy.decision import Choice, CompositeChoice, Decision
from rllib_masked_trading.policy.inputs import InputError, validated
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.window import MAX_BARS
from rllib_masked_trading.workflows.serve import schema
from rllib_masked_trading.workflows.serve.schema import BatchAnswer, Health, Problem
from rllib_masked_trading.workflows.serve.settings import MAX_BODY_BYTES, MAX_REQUESTS

Result = Decision | InputError
Tally = Counter[tuple[str, str]]  # by metric and label

PARTS = ("bars", "account", "book", "action_mask", "observation", "state", "rules", "context")
PROBLEMS: dict[int | str, dict[str, Any]] = {
    401: {"model": Problem, "description": "The token is missing or wrong."},
    403: {"model": Problem, "description": "The server answers only its own machine."},
    408: {"model": Problem, "description": "The body came too slowly."},
    413: {"model": Problem, "description": f"The body is over {MAX_BODY_BYTES:,} bytes."},
    422: {"model": Problem, "description": "The request cannot be decided."},
    503: {"description": "The queue is full. Nothing is stored, so it is safe to ask again."},
}
_WRITERS = {
    kind: TypeAdapter(kind)
    for kind in (Decision, BookDecision, Choice, CompositeChoice, BatchAnswer, Problem)
}


def make_api(
    policy: Policy, batched: Callable[[object], Awaitable[Result]], tally: Tally
) -> FastAPI:
    """`batched` passes one request to `decide`, with whichever others are waiting."""
    api = FastAPI(title="Masked trading", version="1", redoc_url=None)
    bodies = schema.request_schemas(policy)
    limits = {"body_bytes": MAX_BODY_BYTES, "bars": most_bars(policy), "requests": MAX_REQUESTS}
    limits |= {"names": MAX_NAMES} if policy.manifest.book else {}
    ranks = bool(policy.manifest.features and policy.observer.ranks)

    def post(path: str, answer: type) -> Callable[..., Any]:
        body = {"required": True, "content": {"application/json": {"schema": bodies.get(path)}}}
        return api.post(
            path,
            response_model=answer,
            responses=PROBLEMS,
            include_in_schema=path in bodies,
            openapi_extra={"requestBody": body, "security": [{"token": []}, {}]},
        )

    @post("/v1/act", Decision)
    async def act(request: Request) -> Response:
        """Decide for one symbol at the close of its last bar."""
        body = await _read(request)
        # Requests that merely wait together must not be ranked against each other.
        result = decide(policy, [body])[0] if ranks else await batched(body)
        if isinstance(result, InputError):
            raise result
        _count(tally, [result])
        return _respond(result)

    @post("/v1/act/batch", BatchAnswer)
    async def act_for_many(request: Request) -> Response:
        """Decide for many symbols. A bad request gets a problem in its place and harms no other."""
        body = validated(schema.BATCH, await _read(request))
        requests = body.pop("requests")
        results = decide(policy, [body | r if isinstance(r, dict) else r for r in requests])
        _count(tally, results)
        shown = [Problem(str(r), r.field) if isinstance(r, InputError) else r for r in results]
        refused = sum(isinstance(result, InputError) for result in results)
        return _respond(BatchAnswer(shown, refused, policy.fingerprint))

    @post("/v1/book", BookDecision)
    async def act_for_book(request: Request) -> Response:
        """Decide for all of a book's names, at the close of their latest bar."""
        answer = book_acting.act(policy, await _read(request))
        _count(tally, answer.decisions.values())
        return _respond(answer)

    @post("/v1/observation", Choice if policy.interface.layout.is_flat else CompositeChoice)
    async def act_on_observation(request: Request) -> Response:
        """The greedy legal action for an observation and a mask, as the env gives them."""
        choice = policy.act_on_observation(**validated(schema.OBSERVATION, await _read(request)))
        tally["decisions", "observation"] += 1
        return _respond(choice)

    @api.get("/v1/policy", openapi_extra={"security": [{"token": []}, {}]})
    async def describe() -> dict[str, Any]:
        """What the policy needs, its positions and rules, and the server's limits."""
        return policy.describe() | {"limits": limits}

    @api.get("/health")
    async def health() -> Health:
        """Answered by a replica that has loaded the policy."""
        return Health("ok", policy.fingerprint)

    @api.exception_handler(InputError)
    async def refuse(_: Request, error: InputError) -> Response:
        _count(tally, [error])
        return _respond(Problem(str(error), error.field), 422)

    api.openapi()["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return api


def decide(policy: Policy, requests: list[Any]) -> list[Result]:
    """`Policy.act_many`, within the limit on bars."""
    most = most_bars(policy)
    fits = [_bar_count(request) <= most for request in requests]
    # One that is too long still counts as refused, which a rank must know.
    results = policy.act_many(r if fit else {} for r, fit in zip(requests, fits, strict=True))
    problem = f"the limit is {most} bars; send only the last `lookback`"
    return [r if fit else InputError("bars", problem) for r, fit in zip(results, fits, strict=True)]


def most_bars(policy: Policy) -> int:
    """Of one symbol in a request."""
    return policy.observer.reader.most if policy.manifest.features else MAX_BARS


def _bar_count(request: object) -> int:
    bars = request.get("bars") if isinstance(request, dict) else None
    bars = bars.get("timestamp") if isinstance(bars, dict) else bars
    return len(bars) if isinstance(bars, list) else 0


async def _read(request: Request) -> object:
    try:
        return from_json(await request.body())
    except ClientDisconnect:
        raise InputError("body", "ended early") from None
    except ValueError as error:
        raise InputError("body", f"is not JSON: {error}") from None


def _respond(answer: Choice | BookDecision | BatchAnswer | Problem, status: int = 200) -> Response:
    return Response(_WRITERS[type(answer)].dump_json(answer), status, media_type="application/json")


def _count(tally: Tally, results: Iterable[Result]) -> None:
    for result in results:
        if isinstance(result, InputError):
            # A client's own text must not become a label: each costs the exporter memory.
            tally["refusals", next(filter(result.field.startswith, PARTS), "body")] += 1
        else:
            tally["decisions", "gated" if result.gate == "held" else result.order.side] += 1
            for rule in {rule for blocked in result.blocked for rule in blocked.rules}:
                tally["blocks", rule] += 1
