"""The base class and the field types with which input from a client is validated."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

MAX_FIELDS = 128  # of one object with named fields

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

# A field that client libraries send and that changes no reply. Any value is accepted and dropped.
Ignored = Annotated[None, BeforeValidator(lambda _: None, json_schema_input_type=Any)]


class Schema(BaseModel):
    """Input from a client. Unknown fields are refused, and null means the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        _check_num_entries(fields, MAX_FIELDS)
        return {name: value for name, value in fields.items() if value is not None}
