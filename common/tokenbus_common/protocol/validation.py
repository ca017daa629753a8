"""The base class and the field types with which input from a client is validated."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

MAX_FIELDS = 128  # of one object with named fields

# Limits on free-form JSON: a schema, or the arguments of a chat template.
MAX_JSON_BYTES = 256 << 10
MAX_JSON_DEPTH = 64
MAX_JSON_KEYS = 4096  # at the top level


def at_most(max_entries: int) -> Callable[[Any], Any]:
    """A validator to run first: pydantic would build an error for every entry of a huge map, while all streams wait."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > max_entries:
            raise ValueError(f"it has {len(value)} entries; the limit is {max_entries}")
        return value

    return check


def _check_json_size(value: dict[str, Any]) -> dict[str, Any]:
    try:
        num_bytes = len(json.dumps(value, allow_nan=False))
    except (TypeError, RecursionError):
        raise ValueError("it is not JSON, or is nested too deeply") from None
    if num_bytes > MAX_JSON_BYTES:
        raise ValueError(f"it has {num_bytes} bytes; the limit is {MAX_JSON_BYTES}")
    containers: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        containers = _nested_containers(containers)
        if not containers:
            return value
    raise ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH}")


def _nested_containers(containers: list[Any]) -> list[Any]:
    """The lists and maps that are one level below the given ones."""
    nested = []
    for container in containers:
        entries = container.values() if isinstance(container, dict) else container
        nested += [entry for entry in entries if isinstance(entry, dict | list)]
    return nested


JsonObject = Annotated[dict[str, Any], AfterValidator(_check_json_size), BeforeValidator(at_most(MAX_JSON_KEYS))]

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
        at_most(MAX_FIELDS)(fields)
        return {name: value for name, value in fields.items() if value is not None}
