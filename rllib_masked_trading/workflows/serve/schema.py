"""The shapes of the routes' bodies, and their OpenAPI description for one policy."""

from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

from gymnasium import spaces
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from rllib_masked_trading.data.bars import CONTRACT, FLAG_DEFAULTS, MEMBERSHIP, PRICES, SECTOR
from rllib_masked_trading.market.book_settings import MAX_NAMES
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
NULL: Schema = {"type": "null"}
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
    interface = policy.interface
    flag = {"anyOf": [{"type": "boolean"}, {"enum": [0, 1]}]}
    mask, size = _of_space(interface.layout.mask_space, flag), interface.size
    ready: Schema = {"observation": _array({"type": "number"}, size, size), "action_mask": mask}
    if (own := _of_space(interface.space, {"type": "number"})) != ready["observation"]:
        ready["observation"] = {"anyOf": [own, ready["observation"]]}
    if interface.for_mask(interface.layout.mask_size + 1) is not interface:  # any number of items
        item = ready["observation"]["anyOf"][0]["items"]
        ready = {
            "observation": _array(item, 1, MAX_ITEMS),
            "action_mask": _array(flag, 1, MAX_ROWS),
        }
    state = NULL
    if kept := policy.scorer.state_size:
        state = {"anyOf": [_array({"type": "number"}, kept, kept), state]}
    schemas = {OBSERVATION: _object(ready | {"state": state}, list(ready))}
    if not policy.manifest.features:
        draws: Schema = {
            "sample": {"type": "boolean"},
            "seed": {"type": ["integer", "null"], "minimum": 0},
        }
        requests = {"requests": _array(schemas[OBSERVATION], 0, MAX_REQUESTS)}
        return schemas | {BATCH: _object(requests | draws, ["requests"])}

    afresh = {"const": recurrent_state.NEW}
    if kept:
        stamped = _array(
            {"type": "number"}, kept + recurrent_state.STAMP, kept + recurrent_state.STAMP
        )
        state = {"anyOf": [stamped, afresh, *state["anyOf"]]}
    fields: dict[str, Schema] = {name: {"type": "number"} for name in policy.columns}
    fields |= {name: {"type": "number", "exclusiveMinimum": 0} for name in PRICES}
    fields |= {"volume": {"type": "number", "minimum": 0}, **dict.fromkeys(FLAG_DEFAULTS, flag)}
    if extras := policy.observer.reader.extras:
        fields |= {name: {"type": ["number", "null"]} for name in extras.ever_needed}
        fields |= {CONTRACT: {"type": ["string", "number", "null"]}}
    fields["timestamp"] = {
        "description": "When the bar began: ISO 8601, or s, ms, µs or ns since 1970.",
        "type": ["string", "number"],
    }
    observer = policy.observer
    # A symbol with too few bars for a decision still counts in the others' ranks.
    fewest = 0 if observer.ranks else policy.lookback
    series = {
        name: _bars({k: fields[k] for k in ("timestamp", "volume")}, reader.columns, 1, MAX_ROWS)
        for name, reader in observer.context_readers.items()
    }
    context = {"context": _object(series, list(series), extra=True)} if series else {}
    if series:
        context["complete_context"] = _array({"enum": list(series)}, 0, len(series))
    account = snapshot.ACCOUNT.json_schema()
    account["properties"]["level"] = {"enum": list(policy.positions)}
    act = inputs.ACT_REQUEST.json_schema()
    act["properties"] |= {
        "bars": _bars(fields, policy.columns, fewest, observer.reader.most),
        **context,
        "account": {"anyOf": [account, NULL]},
        "action_mask": {"anyOf": [mask, NULL]},
        "state": state,
    }
    book = snapshot.BOOK.json_schema()
    position = {"anyOf": [book.pop("$defs")["Position"], {"type": "number"}]}
    book["properties"] |= dict.fromkeys(("names", "quantity"), _by_symbol(position))
    book |= {"required": ["cash"], "oneOf": [{"required": [n]} for n in ("names", "quantity")]}
    fields |= {MEMBERSHIP: flag, SECTOR: {"type": "string"}}
    by_name = {
        "bars": _by_symbol(_bars(fields, policy.columns, 0, MAX_ROWS)),
        **context,
        "book": book,
        "action_mask": {"anyOf": [_by_symbol(mask), NULL]},
        "state": {"anyOf": [_by_symbol(state), afresh, NULL]},
        "universe": _array({"type": "string"}, 0, MAX_NAMES),
    }
    batch = _object({"requests": _array(act, 0, MAX_REQUESTS), **context}, ["requests"])
    shapes = {ACT: act, BATCH: batch, BOOK: _object(by_name, ["bars"])}
    examples = example_bodies(policy).items()
    return schemas | {route: shapes[route] | {"examples": [body]} for route, body in examples}


def _bars(fields: dict[str, Schema], required: list[str], fewest: int, most: int) -> Schema:
    """As a list of bars, or as columns."""
    fields = {name: {"type": "number"} for name in required} | fields
    columns = {name: _array(field, fewest, most) for name, field in fields.items()}
    rows = _array(_object(fields, required, extra=True), fewest, most)
    return {"anyOf": [rows, _object(columns, required, extra=True)]}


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


def _array(items: Schema, fewest: int, most: int) -> Schema:
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


def _object(properties: dict[str, Schema], required: list[str], *, extra: bool = False) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": extra,
    }
