"""What each POST route answers to a parsed body, apart from HTTP. A replay asks the same way."""

import secrets
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from rllib_masked_trading.policy.decide.acting import act_book
from rllib_masked_trading.policy.decide.decision import (
    BookDecision,
    Choice,
    CompositeChoice,
    Decision,
)
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.bar_window import MAX_BARS
from rllib_masked_trading.policy.request.inputs import OBSERVATION_REQUEST, InputError, validated
from rllib_masked_trading.workflows.serve import schema
from rllib_masked_trading.workflows.serve.schema import BatchAnswer, ChoiceBatch, Problem
from rllib_masked_trading.workflows.serve.settings import ACT, BATCH, BOOK, OBSERVATION

Result = Decision | InputError
Answer = Choice | BookDecision | BatchAnswer
_WRITERS = {
    kind: TypeAdapter(kind)
    for kind in (Decision, BookDecision, Choice, CompositeChoice, BatchAnswer, ChoiceBatch, Problem)
}


def decide(policy: Policy, requests: list[Any], **draws: Any) -> list[Any]:
    """`Policy.act_many`, within the limit on bars."""
    most = most_bars(policy)
    fits = [_bar_count(request) <= most for request in requests]
    # One that is too long still counts as refused, which a rank must know.
    sound: Any = (r if fit else {} for r, fit in zip(requests, fits, strict=True))
    results = policy.act_many(sound, **draws)
    problem = f"the limit is {most} bars; send only the last `lookback`"
    return [r if fit else InputError("bars", problem) for r, fit in zip(results, fits, strict=True)]


def most_bars(policy: Policy) -> int:
    """Of one symbol in a request."""
    return policy.observer.reader.most if policy.manifest.features else MAX_BARS


def decided(result: Result) -> Decision:
    if isinstance(result, InputError):
        raise result
    return result


def _for_one(policy: Policy, body: object) -> Decision:
    return decided(decide(policy, [body])[0])


def _for_many(policy: Policy, body: object) -> BatchAnswer:
    shared = validated(schema.BATCH_REQUEST, body)
    requests, sample = shared.pop("requests"), shared.pop("sample", False)
    seed = shared.pop("seed", None)
    seed = (secrets.randbits(32) if seed is None else seed) if sample else None
    requests = [shared | r if isinstance(r, dict) else r for r in requests]
    results = decide(policy, requests, sample=sample, seed=seed)
    shown = [Problem(str(r), r.field) if isinstance(r, InputError) else r for r in results]
    refused = sum(isinstance(r, Problem) for r in shown)
    if policy.manifest.features:
        return BatchAnswer(shown, refused, policy.fingerprint)
    return ChoiceBatch(shown, refused, policy.fingerprint, seed)


def _for_observation(policy: Policy, body: object) -> Choice:
    return policy.act_on_observation(**validated(OBSERVATION_REQUEST, body))


# Each raises an `InputError` for a body that it cannot decide.
ANSWERS: dict[str, Callable[[Policy, object], Answer]] = {
    ACT: _for_one,
    BATCH: _for_many,
    BOOK: act_book,
    OBSERVATION: _for_observation,
}


def as_json(answer: Answer | Problem) -> bytes:
    return _WRITERS[type(answer)].dump_json(answer)


def parts(route: str, answer: dict[str, Any]) -> dict[Any, dict[str, Any]]:
    """The decisions in an answer's JSON, by place or by symbol, and none of its problems."""
    if route == BOOK:
        return answer.get("decisions", {})
    each = enumerate(answer.get("results", [answer]))
    return {place: result for place, result in each if "action" in result}


def _bar_count(request: object) -> int:
    bars = request.get("bars") if isinstance(request, dict) else None
    bars = bars.get("timestamp") if isinstance(bars, dict) else bars
    return len(bars) if isinstance(bars, list) else 0
