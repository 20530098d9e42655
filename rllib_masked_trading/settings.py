"""What every section of settings shares: strict keys, readable errors, YAML and `--set`."""

import copy
import difflib
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, cast, get_args, get_origin

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import ErrorDetails

from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import unreadable

Flat = dict[str, Any]  # JSON values by dotted key, as `--set` takes them

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 20
_NUMBER = re.compile(r"\b(int|float)\b")
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
# Settings that hold tickers or headings. YAML would take ON, TRUE, 0x1 or 1.10 for something else.
_NAMES = re.compile(
    r"((set|space)\.)?data\.(context\.[^.]+\.)?"
    r"(symbols?|(trusted_)?columns|header|roles|where|renames|features\.([^.]+\.)?(of|label))(\..*)?"
)


class Section(BaseModel):
    """A frozen group of settings. The docstring under each field is its help."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    # Each key that a stored file may lack, with the value that does what was done before it came.
    ADDED: ClassVar[Flat] = {}

    @classmethod
    def completed(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that some release wrote out in full, with the keys that it did not have."""
        values = copy.deepcopy(cls.ADDED) | dict(stored)
        for name, inner in cls._subsections().items():
            if isinstance(values.get(name), Mapping):
                values[name] = inner.completed(values[name])
        return values

    @classmethod
    def added_keys(cls) -> Flat:
        """`ADDED` of this section and its subsections, by dotted key."""
        return cls.ADDED | {
            f"{name}.{key}": value
            for name, inner in cls._subsections().items()
            for key, value in inner.added_keys().items()
        }

    @classmethod
    def _subsections(cls) -> "dict[str, type[Section]]":
        return {
            name: kind
            for name, field in cls.model_fields.items()
            for kind in cast(Any, (field.annotation, *get_args(field.annotation)))
            if kind
            and hasattr(kind, "model_fields")
            and get_origin(field.annotation) not in (dict, tuple)
        }

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """RLlib's checkpoints hold pickled sections, and an old one lacks the newer keys."""
        super().__setstate__(state)
        for name, field in type(self).model_fields.items():
            if name not in self.__dict__:
                default = field.get_default(call_default_factory=True)
                self.__dict__[name] = self.ADDED.get(name, default)
                if self.__dict__[name] != default:  # or a copy would take the default
                    self.__pydantic_fields_set__.add(name)

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        return [(name, without_credentials(value)) for name, value in super().__repr_args__()]

    @model_serializer(mode="wrap", when_used="json")
    def _without_credentials(
        self, dump: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> Any:
        """JSON is the form in which settings are stored and shown."""
        keep = (info.context or {}).get("credentials")
        return dump(self) if keep else without_credentials(dump(self))

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if values is None:  # a YAML heading with every line under it commented out
            return {}
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; did you mean {cls._nearest(key)!r}?")
        return values

    @classmethod
    def _nearest(cls, key: object) -> str:
        """Among this section's keys and its subsections', since an indent is easily lost."""
        paths = {
            inner: f"{name}.{inner}"
            for name, field in cls.model_fields.items()
            for inner in getattr(field.annotation, "model_fields", ())
        } | {name: name for name in cls.model_fields}
        initials = "".join(word[:1] for word in str(key).split("_"))  # learning_rate is lr
        return (
            paths.get(initials)
            or paths[difflib.get_close_matches(str(key).lower(), paths, n=1, cutoff=0)[0]]
        )

    @field_validator("*", mode="before")
    @classmethod
    def _read_number(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML leaves 1e6 as text, and pydantic would take `yes` for 1."""
        if not (isinstance(value, bool) or (isinstance(value, str) and _EXPONENT.match(value))):
            return value
        if not _NUMBER.search(str(cls.model_fields[info.field_name or ""].annotation)):
            return value
        if isinstance(value, bool):
            raise ValueError(f"give a number, not {value}")
        return float(value)

    @classmethod
    def parse(cls, values: Any, where: str = "") -> Self:
        """Validate `values`, or raise one `UserError` that names each bad key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = "; ".join(cls._elsewhere(_describe(problem)) for problem in error.errors())
            raise UserError(f"{where}: {problems}" if where else problems) from None

    @classmethod
    def _elsewhere(cls, problem: str) -> str:
        """A key that is unknown in one section may be spelt right, and belong in another."""
        if unknown := re.fullmatch(r"\w+: unknown key '(\w+)'; did you mean '(.*)'\?", problem):
            homes = [
                f"{name}.{unknown[1]}"
                for name, inner in cls._subsections().items()
                if unknown[1] in inner.model_fields
            ]
            if homes and not difflib.get_close_matches(
                unknown[1], unknown[2].split("."), cutoff=0.8
            ):
                return f"{problem[: unknown.start(2)]}{homes[0]}'?"
        return problem

    def flat(self, *, given_only: bool = False) -> Flat:
        """Each setting of this section and its subsections, or only those that were set."""
        values: Flat = {}
        for name, value in self.model_dump(mode="json", exclude_unset=given_only).items():
            if isinstance(inner := getattr(self, name), Section):
                values |= {f"{name}.{k}": v for k, v in inner.flat(given_only=given_only).items()}
            else:
                values[name] = value
        return values

    def inheriting(self, values: Flat) -> Self:
        """A copy in which each key that was left unset is taken from `values`, if it is there."""
        unset = self.flat().keys() - self.flat(given_only=True).keys()
        inherited = {key: value for key, value in values.items() if key in unset}
        return self.parse(apply_overrides(self.model_dump(exclude_unset=True), inherited))


def _describe(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type" and key:
        message = f"this is a section; set its keys, as in {key}.KEY=VALUE"
    if problem["type"] not in ("value_error", "missing"):
        message += f", not {without_credentials(problem['input'])!r:.80}"
    return f"{key}: {message}" if key else message


def with_numbers(value: Any) -> Any:
    """For values that no field describes: 1e-5, which YAML leaves as text, becomes a number."""
    if isinstance(value, dict):
        return {key: with_numbers(part) for key, part in value.items()}
    if isinstance(value, list):
        return [with_numbers(part) for part in value]
    return float(value) if isinstance(value, str) and _EXPONENT.match(value) else value


class _Loader(yaml.SafeLoader):
    """Refuses what plain YAML would misread in silence, or expand without bound."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):
            event = self.peek_event()
            if not isinstance(self.anchors.get(event.anchor), yaml.ScalarNode | None):
                raise yaml.MarkedYAMLError(
                    problem="an alias may repeat one value only; write the list or section out",
                    problem_mark=event.start_mark,
                )
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        # YAML 1.1 reads the time 16:00 as 960, and 010 as 8.
        text = node.value
        octal = text.startswith("0") and text.isdigit() and len(text) > 1
        return text if ":" in text or octal else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def _with_names_as_text(node: yaml.Node, key: str) -> yaml.Node:
    """`node` is the value of the dotted `key`."""
    if isinstance(node, yaml.MappingNode):
        for i, (name, value) in enumerate(node.value):
            inner = f"{key}.{name.value}".removeprefix(".")
            if _NAMES.fullmatch(key) or name.tag.endswith(":bool"):
                name = _as_text(name)
            node.value[i] = (name, _with_names_as_text(value, inner))
    elif isinstance(node, yaml.SequenceNode):
        node.value = [_with_names_as_text(item, key) for item in node.value]
    elif _NAMES.fullmatch(key) and node.value not in ("null", "~", ""):
        return _as_text(node)
    return node


def _as_text(node: yaml.Node) -> yaml.Node:
    """A new node, since an alias may share this one."""
    is_scalar = isinstance(node, yaml.ScalarNode)
    return yaml.ScalarNode("tag:yaml.org,2002:str", node.value) if is_scalar else node


def _parse_yaml(text: str | bytes, where: str, key: str = "") -> Any:
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        return node and loader.construct_document(_with_names_as_text(node, key))
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, and any secret in that
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{where} is not valid YAML{place}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a settings file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except PermissionError as error:
        raise unreadable(path, error) from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MiB, the limit for a settings file")
    values = _parse_yaml(content, str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} must be a YAML file of `key: value` settings")
    return values


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`["run.seed=1"]`, as given to `--set`, becomes `{"run.seed": 1}`."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set takes key.path=value, not {assignment!r}")
        overrides[key.strip()] = _typed_value(key.strip(), text)
    return overrides


def _typed_value(key: str, text: str) -> Any:
    """YAML, but for text that begins with one of its signs: `%d.%m.%Y`, `*.csv`, `|`."""
    if re.fullmatch(r"[%*@|>,#&!`].*|[-?:\t ]", text):
        return text
    return _parse_yaml(text, f"the value of --set {key}", key)


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested `values` with each dotted key set."""
    result = copy.deepcopy(dict(values))
    for key, value in overrides.items():
        *parents, last = key.split(".")
        section: Any = result
        for name in parents:
            place = _place(section, name, key)
            if isinstance(section, list) and isinstance(section[place], str):
                section[place] = {"name": section[place]}
            elif isinstance(section, dict) and section.get(name) is None:
                section[name] = {}
            section = section[place]
            if not (isinstance(section, dict) or _is_named_list(section)):
                raise UserError(f"cannot set {key}: {name} is a value, not a section")
        # A later key may set something inside it.
        section[_place(section, last, key)] = (
            copy.deepcopy(value) if isinstance(value, list | dict) else value
        )
    return result


def _is_named_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, str | dict) for entry in value)


def _place(section: dict[str, Any] | list[Any], name: str, key: str) -> Any:
    """An entry of a list, such as a feature, goes by its number from 0, its label or its name."""
    if isinstance(section, dict):
        return name
    if name.isdecimal() and int(name) < len(section):
        return int(name)
    entries = [entry if isinstance(entry, dict) else {"name": entry} for entry in section]
    names = [str(e.get("label") or e.get("name") or e.get("function")) for e in entries]
    found = [i for i, own in enumerate(names) if name in (own, own.partition(":")[2])]
    if len(found) != 1:
        raise UserError(
            f"cannot set {key}: {len(found) or 'none'} of {', '.join(names)} "
            f"{'are' if found else 'is'} called {name}; name one, or give its number from 0"
        )
    return found[0]
