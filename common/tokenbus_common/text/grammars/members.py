"""The grammar of an object's members in any order, since a model does not keep to the order of a schema."""

from collections.abc import Callable
from typing import Any

from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.builder import GrammarBuilder, one_of
from tokenbus_common.text.grammars.tool_schema import UnsupportedSchemaError

MAX_TRACKED_MEMBERS = 64  # A rule's parameter has one bit for each member that has been written.

# Takes a key and the schema of its value.
MemberGrammar = Callable[[str, Any], str]
# Takes the keys that the schema declares, and the schema of the value under any other key.
ExtraMemberGrammar = Callable[[list[str], Any], str]


def members_grammar(
    builder: GrammarBuilder, schema: Json, member: MemberGrammar, extra_member: ExtraMemberGrammar, separator: str
) -> str:
    """An object with `properties` gets no others unless its schema asks for them: a model would only invent them."""
    properties = schema.get("properties", {})
    required_keys = schema.get("required", [])
    has_names = isinstance(required_keys, list) and all(isinstance(key, str) for key in required_keys)
    if not has_names or not isinstance(properties, dict):
        raise UnsupportedSchemaError("malformed properties")
    extra_schema = schema.get("additionalProperties", not properties)
    if "patternProperties" in schema:
        extra_schema = True

    required_keys = list(dict.fromkeys(required_keys))
    optional_keys = [key for key, value in properties.items() if key not in required_keys and value is not False]
    required = [builder.rule(member(key, properties.get(key, extra_schema or True))) for key in required_keys]
    optional = [builder.rule(member(key, properties[key])) for key in optional_keys]
    extra = [] if extra_schema is False else [builder.rule(extra_member([*properties, *required_keys], extra_schema))]
    return _in_any_order(builder, required, optional, extra, separator)


def _in_any_order(
    builder: GrammarBuilder, required: list[str], optional: list[str], repeatable: list[str], separator: str
) -> str:
    # Past the limit, a required member has a fixed place at the end, and an optional one may repeat.
    fixed = "".join(f" {separator} {member}" for member in required[MAX_TRACKED_MEMBERS:])
    num_required = min(len(required), MAX_TRACKED_MEMBERS)
    tracked = [*required, *optional][:MAX_TRACKED_MEMBERS]
    repeatable = [*optional[MAX_TRACKED_MEMBERS - num_required :], *repeatable]
    repeats = builder.rule(f"({separator} {one_of(*repeatable)})*") if repeatable else ""
    if not tracked:
        return f"({one_of(*repeatable)} {repeats})?" if repeatable else ""

    rest = builder.new_name()
    continuations = ['""' + (f" %if is_ones([0:{num_required}])" if num_required else "")]
    beginnings = [f"{member} {repeats} {rest}::0x0" for member in repeatable]
    for bit, member in enumerate(tracked):
        continuations.append(f"{separator} {member} {repeats} {rest}::set_bit({bit}) %if bit_clear({bit})")
        beginnings.append(f"{member} {repeats} {rest}::{1 << bit:#x}")
    builder.define(f"{rest}::_", " | ".join(continuations))
    return builder.rule(" | ".join(beginnings)) + (fixed if required else "?")
