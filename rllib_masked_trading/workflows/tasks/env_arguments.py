"""Whether an env takes `env.config` as keyword arguments, or as the one dict that RLlib gives."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from rllib_masked_trading.errors import UserError

_RLLIBS_NAMES = re.compile(r"_|_?(env_?)?(config|cfg|conf)|env_?(context|ctx)")
_NAMES_OF_DICTS = re.compile(
    r"(?!(use|with|has|is|no|n|num|max|min)_)\w*"
    r"(config|cfg|context|ctx|options|opts|params|parameters|settings|args)"
)
_DICT_TYPES = re.compile(r"dict|mapping|context|config", re.IGNORECASE)
_OTHER_TYPES = re.compile(r"\b(bool|int|float|str|list|tuple|ndarray|Path)\b")


def call_with_config(source: Callable[..., Any], config: dict[str, Any]) -> Any:
    """The first parameter gets the whole dict only if it can hold one, and nothing else fits."""
    parameters = list(inspect.signature(source).parameters.values())
    if not parameters or parameters[0].name in config or not _can_hold_a_dict(parameters[0]):
        return source(**config)
    first, *others = parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in others)
    names = {each.name for each in others}
    named = {key: value for key, value in config.items() if key in names}
    is_required, is_rllibs = first.default is first.empty, _RLLIBS_NAMES.fullmatch(first.name)

    if not is_required and named == config and (config or not is_rllibs):
        return source(**config)
    if is_rllibs and not (is_required or config):
        with contextlib.suppress(KeyError):  # its defaults are for None, and an empty dict has none
            return _call(source, first, config, named)
        return source()
    if is_rllibs or (is_required and not named):
        return _call(source, first, config, named)
    if not _looks_like_a_dict(first) and (takes_any or named):
        return source(**config)
    if _looks_like_a_dict(first) and not (takes_any or named):
        return _call(source, first, config, {})
    raise UserError(
        f"env.config: {sorted(config.keys() - names) or 'it'} could be meant for the env's first "
        f"parameter, {first.name}. If so, write env.config: {{{first.name}: {{...}}}}. If not, "
        f"check the spelling, and give {first.name} a value of its own, such as null"
    )


def _call(
    source: Callable[..., Any], first: Parameter, config: dict[str, Any], named: dict[str, Any]
) -> Any:
    if first.kind is first.KEYWORD_ONLY:
        return source(**{first.name: config}, **named)
    return source(config, **named)


def _can_hold_a_dict(parameter: Parameter) -> bool:
    default, kind = parameter.default, str(parameter.annotation)
    return (
        parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and (default is None or default is parameter.empty or isinstance(default, Mapping))
        and bool(_DICT_TYPES.search(kind) or not _OTHER_TYPES.search(kind))
    )


def _looks_like_a_dict(parameter: Parameter) -> bool:
    return bool(
        isinstance(parameter.default, Mapping)
        or _DICT_TYPES.search(str(parameter.annotation))
        or _NAMES_OF_DICTS.fullmatch(parameter.name)
    )
