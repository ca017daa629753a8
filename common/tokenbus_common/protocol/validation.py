"""The base class and the field types with which input from a client is validated."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationInfo,
    model_validator,
)

MAX_FIELDS = 128  # of one object with named fields
MAX_IGNORED_NAMES = 32  # that are collected from one request

# Limits on free-form JSON: a schema, or the arguments of a chat template.
MAX_JSON_BYTES = 256 << 10
MAX_JSON_VALUES = MAX_JSON_BYTES // 2  # more cannot fit in that many bytes
MAX_JSON_DEPTH = 64
MAX_JSON_KEYS = 4096  # at the top level

_CONTAINER_TYPES = (dict, list)


def _check_num_entries(value: Any, max_entries: int) -> Any:
    if isinstance(value, _CONTAINER_TYPES) and len(value) > max_entries:
        raise ValueError(f"it has {len(value)} entries; the limit is {max_entries}")
    return value


def at_most(max_entries: int) -> BeforeValidator:
    """Counts a list or a map before pydantic validates its entries, for which all streams would wait."""
    return BeforeValidator(lambda value: _check_num_entries(value, max_entries))


def at_most_nested(max_entries: int, *, fields: tuple[str, ...], what: str) -> BeforeValidator:
    """The same for a list of objects, whose lists under `fields` are counted together."""

    def check(objects: Any) -> Any:
        if not isinstance(objects, list):
            return objects
        values = [entry.get(field) for entry in objects if isinstance(entry, dict) for field in fields]
        num_entries = sum(len(value) for value in values if isinstance(value, list))
        if num_entries > max_entries:
            raise ValueError(f"it has {num_entries} {what}; the limit is {max_entries}")
        return objects

    return BeforeValidator(check)


def at_most_values(max_values: int) -> BeforeValidator:
    """The same for all the values within a list or a map, at any depth."""

    def check(value: Any) -> Any:
        if isinstance(value, _CONTAINER_TYPES):
            _measure_depth(value, max_values)
        return value

    return BeforeValidator(check)


def _check_json_size(value: dict[str, Any]) -> dict[str, Any]:
    if _measure_depth(value, MAX_JSON_VALUES) > MAX_JSON_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH}")
    try:
        num_bytes = len(json.dumps(value, allow_nan=False))
    except TypeError:
        raise ValueError("it is not JSON") from None
    if num_bytes > MAX_JSON_BYTES:
        raise ValueError(f"it has {num_bytes} bytes; the limit is {MAX_JSON_BYTES}")
    return value


def _measure_depth(value: Any, max_values: int) -> int:
    """Walks a list or a map level by level. Each level is counted against `max_values` before it is looked at."""
    containers = [value]
    num_values = 0
    depth = 0
    while containers:
        depth += 1
        num_values += sum(map(len, containers))
        if num_values > max_values:
            raise ValueError(f"it has more than the limit of {max_values} values")
        containers = _nested_containers(containers)
    return depth


def _nested_containers(containers: list[Any]) -> list[Any]:
    """The lists and maps that are one level below the given ones."""
    nested = []
    for container in containers:
        entries = container.values() if isinstance(container, dict) else container
        nested += [entry for entry in entries if isinstance(entry, _CONTAINER_TYPES)]
    return nested


JsonObject = Annotated[dict[str, Any], AfterValidator(_check_json_size), at_most(MAX_JSON_KEYS)]

# The names that the current HTTP request has had ignored, as an ordered set. None where unknown fields are refused.
_ignored_names: ContextVar[dict[str, None] | None] = ContextVar("ignored_names", default=None)


@contextmanager
def ignoring_unknown_fields(names: dict[str, None]) -> Iterator[None]:
    """Within this block every Schema drops its unknown fields, and adds their names to `names`."""
    token = _ignored_names.set(names)
    try:
        yield
    finally:
        _ignored_names.reset(token)


def ignore(name: str) -> bool:
    """Reports a part of the request that is left out, such as a hosted tool. If False, it must be refused instead."""
    names = _ignored_names.get()
    if names is None:
        return False
    if len(names) < MAX_IGNORED_NAMES:
        names[name] = None
    return True


def _drop_hint(_value: Any, info: ValidationInfo) -> None:
    assert info.field_name
    ignore(info.field_name)


# Both types take any value and drop it, even where unknown fields are refused.
# A Hint is a setting that changes no reply, such as `user`. It is reported as ignored.
Hint = Annotated[None, BeforeValidator(_drop_hint, json_schema_input_type=Any)]
# An Ignored field is a label, or a part of a reply that comes back, such as an item's `id`. It is not reported.
Ignored = Annotated[None, BeforeValidator(lambda _: None, json_schema_input_type=Any)]

# By the name of a field that would change the reply and is not served: its values that change nothing.
UnservedFields = Mapping[str, tuple[Any, ...]]


class Schema(BaseModel):
    """Input from a client. Null means the default. Unknown fields are refused, except under `ignoring_unknown_fields`.

    A union of Schemas needs a discriminator, or else the members that do not match report the fields as ignored.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    unserved_fields: ClassVar[UnservedFields] = {}  # These are never ignored, unless their value changes nothing.

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_ignored_fields(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        _check_num_entries(fields, MAX_FIELDS)
        fields = {name: value for name, value in fields.items() if value is not None}
        if _ignored_names.get() is None:
            return fields

        known_names = _input_names(cls)
        for name in [name for name in fields if name not in known_names]:
            changes_reply = name in cls.unserved_fields and fields[name] not in cls.unserved_fields[name]
            if not changes_reply:  # pydantic refuses the fields that stay
                ignore(name)
                del fields[name]
        return fields


@cache
def _input_names(schema: type[BaseModel]) -> frozenset[str]:
    """The keys under which a client may give the fields."""
    names: set[str] = set()
    for name, field in schema.model_fields.items():
        alias = field.validation_alias or name
        names.update(map(str, alias.choices) if isinstance(alias, AliasChoices) else [str(alias)])
    return frozenset(names)
