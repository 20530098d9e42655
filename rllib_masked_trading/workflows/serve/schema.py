"""The shapes of the routes' bodies, and their OpenAPI description for one policy."""

from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

from gymnasium import spaces
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from rllib_masked_trading.data.bars import CONTRACT, FLAG_DEFAULTS, MEMBERSHIP, PRICES, SECTOR
from rllib_masked_trading.market.settings.book import MAX_NAMES
from rllib_masked_trading.policy.decide.decision import Choice, CompositeChoice, Decision
from rllib_masked_trading.policy.decide.observations import MAX_ITEMS
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request import inputs, recurrent_state, snapshot
from rllib_masked_trading.workflows.serve.example import example_bodies
from rllib_masked_trading.workflows.serve.settings import (
    ACT,
    BATCH,
    BOOK,
    MAX_BODY_BYTES,
    MAX_REQUESTS,
    OBSERVATION,
)

Schema = dict[str, Any]
NULL, NUMBER, AFRESH = {"type": "null"}, {"type": "number"}, {"const": recurrent_state.NEW}
FLAG = {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}]}
BAR: Schema = {
    "timestamp": {
        "description": "When the bar began: ISO 8601, or s, ms, µs or ns since 1970.",
        "type": ["string", "number"],
    },
    **dict.fromkeys(PRICES, NUMBER | {"exclusiveMinimum": 0}),
    "volume": NUMBER | {"minimum": 0},
    **dict.fromkeys(FLAG_DEFAULTS, FLAG),
}
MAX_ROWS = MAX_BODY_BYTES  # of a context, which only the size of the body limits


@with_config(ConfigDict(extra="forbid"))
class BatchRequest(TypedDict):
    requests: Annotated[list[Any], Field(max_length=MAX_REQUESTS)]
    context: NotRequired[Any]  # for each request that has none of its own
    complete_context: NotRequired[Any]  # likewise
    sample: NotRequired[bool]  # for an env's policy
    seed: NotRequired[Annotated[int, Field(ge=0, lt=2**64)] | None]


@dataclass(frozen=True)
class Problem:
    """Why there is no decision. With a 422, `field` is the part of the request to mend."""

    detail: str
    field: str | None = None


@dataclass(frozen=True)
class BatchAnswer:
    """A decision or a problem for each request, in order. `refused` counts the problems."""

    results: list[Decision | Problem]
    refused: int
    fingerprint: str


@dataclass(frozen=True)
class ChoiceBatch(BatchAnswer):
    """That of an env's policy. `seed` gives the same draws again, and is null if none was made."""

    results: list[CompositeChoice | Choice | Problem]  # type: ignore[assignment]
    seed: int | None


@dataclass(frozen=True)
class Health:
    status: str
    fingerprint: str


BATCH_REQUEST = TypeAdapter(BatchRequest)


def request_schemas(policy: Policy) -> dict[str, Schema]:
    """Each POST route's body. They are checked by `Policy`, whose errors name the field."""
    schemas = {OBSERVATION: _observation(policy)}
    if not policy.manifest.features:
        seed = {"type": ["integer", "null"], "minimum": 0}
        draws: Schema = {"sample": {"type": "boolean"}, "seed": seed}
        return schemas | {BATCH: _batch(schemas[OBSERVATION], draws)}
    shapes = {ACT: _act(policy), BOOK: _book(policy)}
    shapes[BATCH] = _batch(shapes[ACT], _contexts(policy))
    examples = example_bodies(policy).items()
    return schemas | {route: shapes[route] | {"examples": [body]} for route, body in examples}


def _observation(policy: Policy) -> Schema:
    interface = policy.interface
    observation, mask = _numbers(interface.size), _mask(policy)
    own = _of_space(interface.space, NUMBER)
    if interface.for_mask(interface.layout.mask_size + 1) is not interface:  # any number of items
        observation, mask = _array(own["items"], 1, MAX_ITEMS), _array(FLAG, 1, MAX_ROWS)
    elif own != observation:
        observation = _either(own, observation)
    ready = {"observation": observation, "action_mask": mask}
    return _object(ready | {"state": _state(policy, stamped=False)}, list(ready))


def _act(policy: Policy) -> Schema:
    act, account = inputs.ACT_REQUEST.json_schema(), snapshot.ACCOUNT.json_schema()
    account["properties"]["level"] = {"enum": list(policy.positions)}
    # A symbol with too few bars for a decision still counts in the others' ranks.
    fewest = 0 if policy.observer.ranks else policy.lookback
    act["properties"] |= {
        "bars": _bars(_fields(policy), policy.columns, fewest, policy.observer.reader.most),
        **_contexts(policy),
        "account": _either(account, NULL),
        "action_mask": _either(_mask(policy), NULL),
        "state": _state(policy),
    }
    return act


def _book(policy: Policy) -> Schema:
    book = snapshot.BOOK.json_schema()
    position = _either(book.pop("$defs")["Position"], NUMBER)
    book["properties"] |= dict.fromkeys(("names", "quantity"), _by_symbol(position))
    book |= {"required": ["cash"], "oneOf": [{"required": [n]} for n in ("names", "quantity")]}
    fields: Schema = _fields(policy) | {MEMBERSHIP: FLAG, SECTOR: {"type": "string"}}
    parts = {
        "bars": _by_symbol(_bars(fields, policy.columns, 0, MAX_ROWS)),
        **_contexts(policy),
        "book": book,
        "action_mask": _either(_by_symbol(_mask(policy)), NULL),
        "state": _either(_by_symbol(_state(policy)), AFRESH, NULL),
        "universe": _array({"type": "string"}, 0, MAX_NAMES),
    }
    return _object(parts, ["bars"])


def _batch(request: Schema, shared: Schema) -> Schema:
    return _object({"requests": _array(request, 0, MAX_REQUESTS), **shared}, ["requests"])


def _mask(policy: Policy) -> Schema:
    return _of_space(policy.interface.layout.mask_space, FLAG)


def _state(policy: Policy, *, stamped: bool = True) -> Schema:
    if not (size := policy.scorer.state_size):
        return NULL
    of_bars = (_numbers(size + recurrent_state.STAMP), AFRESH) if stamped else ()
    return _either(*of_bars, _numbers(size), NULL)


def _fields(policy: Policy) -> Schema:
    fields = dict.fromkeys(policy.columns, NUMBER) | BAR
    if extras := policy.observer.reader.extras:
        fields |= {name: {"type": ["number", "null"]} for name in extras.ever_needed}
        fields |= {CONTRACT: {"type": ["string", "number", "null"]}}
    return fields


def _contexts(policy: Policy) -> Schema:
    known = {name: BAR[name] for name in ("timestamp", "volume")}
    readers = policy.observer.context_readers
    if not (series := {name: _bars(known, r.columns, 1, MAX_ROWS) for name, r in readers.items()}):
        return {}
    complete = _array({"enum": list(series)}, 0, len(series))
    return {"context": _object(series, list(series), extra=True), "complete_context": complete}


def _bars(fields: dict[str, Schema], required: list[str], fewest: int, most: int) -> Schema:
    """As a list of bars, or as columns."""
    fields = dict.fromkeys(required, NUMBER) | fields
    columns = {name: _array(field, fewest, most) for name, field in fields.items()}
    rows = _array(_object(fields, required, extra=True), fewest, most)
    return _either(rows, _object(columns, required, extra=True))


def _by_symbol(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item, "maxProperties": MAX_NAMES}


def _of_space(space: Any, item: Schema) -> Schema:
    """A value of a Gymnasium space, whose arrays hold `item`."""
    if isinstance(space, spaces.Dict):
        parts = {str(key): _of_space(part, item) for key, part in space.items()}
        return _object(parts, list(parts))
    if isinstance(space, spaces.Tuple):
        each = [_of_space(part, item) for part in space]
        return _array({}, len(each), len(each)) | {"prefixItems": each}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes: Any = space.n if isinstance(space, spaces.Discrete) else space.nvec
        last = sizes + space.start - 1
        item = {"type": "integer", "minimum": int(space.start.min()), "maximum": int(last.max())}
    for length in reversed(space.shape):
        item = _array(item, length, length)
    return item


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _numbers(count: int) -> Schema:
    return _array(NUMBER, count, count)


def _array(items: Schema, fewest: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


def _object(properties: dict[str, Schema], required: list[str], *, extra: bool = False) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": extra,
    }
