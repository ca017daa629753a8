"""The form of an Encode on the wire: its request holds only the fields that differ from their defaults.

A tokenizer refuses a request with a field that it does not know. A newer gateway's new field thus reaches an older
tokenizer only if a client has used it.
"""

from typing import Any

from pydantic import BaseModel

from tokenbus_common.protocol.validation import Schema

_NO_DEFAULT = object()
_defaults_by_type: dict[type[BaseModel], dict[str, Any] | None] = {}


def sparse_fields(record: BaseModel) -> dict[str, Any]:
    """This runs for each message of a chat, where a comprehension or functools.cache would cost a further call."""
    values = record.__dict__
    try:
        defaults = _defaults_by_type[type(record)]
    except KeyError:
        defaults = _defaults_by_type[type(record)] = _plain_defaults(type(record))
    if defaults is None:
        return values
    fields = {}
    for name in record.__pydantic_fields_set__:
        value = values[name]
        if value != defaults[name]:
            fields[name] = value
    return fields


def _plain_defaults(record_type: type[BaseModel]) -> dict[str, Any] | None:
    """None for a record that is no part of the request."""
    if not issubclass(record_type, Schema):
        return None
    defaults = {}
    for name, field in record_type.model_fields.items():
        # Two equal maps may differ in their order, which a chat template shows.
        is_nested = isinstance(field.default, dict | list | BaseModel) and bool(field.default)
        defaults[name] = _NO_DEFAULT if field.is_required() or is_nested else field.default
    return defaults
