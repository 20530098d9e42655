"""An entry of `data.features`, as written and as understood."""

import difflib
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from rllib_masked_trading.data.clock import Interval
from rllib_masked_trading.data.features.registry import FEATURES
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.settings import with_numbers

MAX_FEATURES = 256
MAX_WINDOW = 1024
MAX_LOOKBACK = 100_000  # bars that one observation may read
FOR_CONTEXT = ("level", "change")  # of a traded price, these would depend on its scale
_SHARED = ("interval", "of", "rank", "label")
_FEWEST = {"fast": 2, "slow": 3, "signal": 2}


class FeatureError(UserError):
    """`field` is the part of a live request at fault: `bars`, or `context.NAME`."""

    def __init__(self, problem: str, of: str | None = None) -> None:
        super().__init__(problem)
        self.field = f"context.{of}" if of else "bars"


class Feature(NamedTuple):
    name: str  # of a formula, or a user's `module:function`
    parameters: dict[str, Any]  # with defaults filled in
    history: int  # earlier bars that one value reads, of its own series and interval
    label: str
    interval: str | None = None
    of: str | None = None
    rank: bool = False

    @property
    def is_function(self) -> bool:
        return ":" in self.name

    @property
    def inputs(self) -> tuple[str, ...]:
        everything = ("open", "high", "low", "close", "volume")
        return everything if self.is_function else FEATURES[self.name].inputs


def read_feature(entry: object) -> Feature:
    given = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(given, Mapping) or ("name" in given) == ("function" in given):
        raise ValueError(
            "write a feature as returns, {name: rsi, bars: 14} or "
            f"{{function: 'module:name', lookback: 50}}, not {entry!r:.80}"
        )
    name, parameters, history, words = (_built_in if "name" in given else _function)(given)
    interval, of, rank, label = (given.get(key) for key in _SHARED)
    if interval is not None:
        Interval.read(interval)
    if not isinstance(rank, bool | None):
        raise ValueError(f"{name}: rank is true or false, not {rank!r:.60}")
    for key, text in (("of", of), ("label", label)):
        if text is not None and not (isinstance(text, str) and 0 < len(text) <= 100):
            raise ValueError(f"{name}: {key} must be a name, not {text!r:.60}")
    if of and rank:
        raise ValueError(f"{name}: every symbol sees the same {of}, so there is nothing to rank")
    if name in FOR_CONTEXT and not of:
        raise ValueError(f"{name} is for a context series, such as a rate; name one with `of`")
    label = label or "_".join(filter(None, (of, *words, interval, "rank" if rank else "")))
    return Feature(name, parameters, history, label, interval, of, bool(rank))


def _built_in(given: Mapping[str, Any]) -> tuple[str, dict[str, Any], int, list[str]]:
    name = given["name"]
    if not isinstance(name, str) or name not in FEATURES:
        raise ValueError(
            f"{name!r:.60} is not one of the built-in features, {', '.join(FEATURES)}"
            f"{_hint(name, FEATURES) or '.'} A column of your own goes in data.columns, and a "
            "function is written {function: 'module:name', lookback: 50}"
        )
    formula = FEATURES[name]
    _check_keys(name, given, ["name", *formula.defaults])
    values = {key: default for key, default in formula.defaults.items() if key != "lookback"}
    for key in values.keys() & given.keys():
        fewest = formula.fewest if key == "bars" else _FEWEST.get(key, 1)
        whole = isinstance(values[key], int)
        values[key] = (
            _count(name, key, given[key], fewest) if whole else _size(name, key, given[key])
        )
    if "fast" in values and values["fast"] >= values["slow"]:
        raise ValueError(f"{name}: fast ({values['fast']}) must be under slow ({values['slow']})")
    history = formula.history(**values)
    if "lookback" in formula.defaults:
        if "lookback" in given:
            history = _count(name, "lookback", given["lookback"], int(max(values.values())))
        values["lookback"] = history
    words = [f"{values[key]:g}" for key in formula.defaults if key in given]
    return name, values, history, [name, *words]


def _function(given: Mapping[str, Any]) -> tuple[str, dict[str, Any], int, list[str]]:
    path, options = given["function"], with_numbers(given.get("options") or {})
    if not (isinstance(path, str) and re.fullmatch(r"\w+(\.\w+)*:\w+", path)):
        raise ValueError(f"write a function as 'module:name', not {path!r:.80}")
    _check_keys(path, given, ["function", "lookback", "options"])
    if "lookback" not in given:
        raise ValueError(f"{path} needs a lookback: how many earlier bars one value reads")
    try:
        json.dumps(dict(**options), allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError(f"{path}: options must map its keywords to plain values") from None
    words = [path.partition(":")[2], *(f"{value!s:.20}" for value in options.values())]
    return path, options, _count(path, "lookback", given["lookback"], 0), words


def _check_keys(name: str, given: Mapping[str, Any], own: list[str]) -> None:
    known = [*own[1:], *_SHARED]
    for key in given:
        if key not in (own[0], *known):
            raise ValueError(
                f"{name} has no parameter {key!r:.60}; it takes {', '.join(known)}"
                + _hint(key, known)
            )


def _hint(word: object, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def _count(name: str, key: str, value: Any, fewest: int) -> int:
    if type(value) not in (int, float) or not fewest <= value <= MAX_LOOKBACK or value % 1:
        raise ValueError(
            f"{name}: {key} must be a whole number from {fewest} to {MAX_LOOKBACK:,}, "
            f"not {value!r:.60}"
        )
    return int(value)


def _size(name: str, key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 1e-6 < value < math.inf:
        raise ValueError(f"{name}: {key} must be a positive number, not {value!r:.60}")
    return float(value)


def read_features(entries: Sequence[object], columns: Sequence[str] = ()) -> list[Feature]:
    """Each has a label that no other has, nor any of the `columns` beside them."""
    features: list[Feature] = []
    taken = {"timestamp", "symbol", *columns}
    for each in map(read_feature, entries):
        label, number = each.label, 1
        while label in taken:
            number += 1
            label = f"{each.label}.{number}"
        taken.add(label)
        features.append(each._replace(label=label))
    return features


def function_paths(entries: Sequence[object]) -> dict[str, str]:
    """The user's code that these entries name, by setting."""
    return {
        f"data.features.{i}.function": entry["function"]
        for i, entry in enumerate(entries)
        if isinstance(entry, Mapping) and "function" in entry
    }


def _checked(value: object) -> list[object]:
    if isinstance(value, Mapping) and not value.keys() & {"name", "function"}:
        raise ValueError(
            "give a list, such as [returns, {name: rsi, bars: 14}]. To set or search one "
            "feature's parameter, list the feature in the experiment first"
        )
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if len(entries) > MAX_FEATURES:
        raise ValueError(f"there are {len(entries):,}, and the limit is {MAX_FEATURES}")
    for i, entry in enumerate(entries):
        try:
            read_feature(entry)
        except ValueError as error:
            raise ValueError(f"entry {i + 1}: {error}") from None
        if isinstance(entry, str) and entry in entries[:i]:  # a sweep may draw two alike
            raise ValueError(f"{entry!r} is listed twice")
    return entries


Entries = Annotated[list[str | dict[str, Any]], BeforeValidator(_checked)]
