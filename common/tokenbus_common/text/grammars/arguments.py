"""The grammar of a call's arguments, as JSON or with strings that have no quotes."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.builder import ANY_TEXT, COLON, COMMA, GrammarBuilder, literal, one_of, regex
from tokenbus_common.text.grammars.members import members_grammar
from tokenbus_common.text.grammars.schema_cleanup import FORMAT_PATTERNS
from tokenbus_common.text.grammars.tool_schema import ToolSchema, UnsupportedSchemaError

# The keywords that constrain a value, and that only llguidance's own compiler may enforce.
_OTHER_KEYWORDS = {
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "dependencies",
    "unevaluatedProperties",
    "unevaluatedItems",
    "uniqueItems",
    "contains",
    "not",
    "if",
}
_JSON_KEY = r'/"[^"\\\x00-\x1f]*"/'


def check_keywords(tool: ToolSchema, variant: Json) -> None:
    if tool.strict and (keywords := _OTHER_KEYWORDS & variant.keys()):
        raise UnsupportedSchemaError(min(keywords))


def loosened_on_failure(tool: ToolSchema, grammar: Callable[[Any], str], schema: Any, loose_schema: Any = True) -> str:
    """The grammar of the schema. If that cannot be written, a strict tool is refused and any other is loosened."""
    try:
        return grammar(schema)
    except (UnsupportedSchemaError, RecursionError) as error:
        if tool.strict:
            cause = error if isinstance(error, UnsupportedSchemaError) else "a schema so deep"
            raise RequestError(f"the tool {tool.name} is strict, and {cause} cannot be enforced") from None
        return grammar(loose_schema)


def parameters_grammar(tool: ToolSchema, object_grammar: Callable[[Json], str]) -> str:
    """Applies `object_grammar` to each variant of the tool's parameters. A tool that declares none takes none."""

    def grammar(schema: Json) -> str:
        expressions = []
        for variant in tool.variants(schema):
            check_keywords(tool, variant)
            expressions.append(object_grammar({"additionalProperties": False, **variant}) or '""')
        return one_of(*expressions)

    return loosened_on_failure(tool, grammar, tool.parameters, {"type": "object", "additionalProperties": True})


def json_value_grammar(builder: GrammarBuilder, tool: ToolSchema, schema: Any) -> str:
    return loosened_on_failure(tool, lambda part: builder.json(tool.standalone(part), strict=tool.strict), schema)


def json_arguments_grammar(builder: GrammarBuilder, tool: ToolSchema) -> str:
    if _OTHER_KEYWORDS & tool.parameters.keys():
        return builder.json(tool.parameters, strict=tool.strict)

    def key_literal(key: str) -> str:
        return literal(json.dumps(key, ensure_ascii=False))

    def member(key: str, schema: Any) -> str:
        return f"{key_literal(key)} {COLON} {json_value_grammar(builder, tool, schema)}"

    def extra_member(declared_keys: list[str], schema: Any) -> str:
        key = other_key(builder, _JSON_KEY, map(key_literal, declared_keys))
        return f"{key} {COLON} {json_value_grammar(builder, tool, schema)}"

    def members(schema: Json) -> str:
        return members_grammar(builder, schema, member, extra_member, COMMA)

    return builder.tool_rule(tool, lambda: f'"{{" {parameters_grammar(tool, members)} "}}"')


def other_key(builder: GrammarBuilder, key_regex: str, declared_literals: Iterable[str]) -> str:
    """A lexeme for any key but the declared ones."""
    declared = list(filter(None, declared_literals))
    return builder.terminal(f"{key_regex} & ~{one_of(*declared)}" if declared else key_regex)


def raw_string_grammar(builder: GrammarBuilder, variant: Json, closer: str, padding: str = "") -> str:
    """A string with no quotes and no escapes, then the padding and the marker that ends it."""
    if "enum" in variant:
        return builder.text_through(one_of(*(literal(value) or '""' for value in variant["enum"])), closer, padding)
    constraints = []
    if "pattern" in variant:
        constraints.append(_pattern_lexeme(str(variant["pattern"])))
    if "format" in variant:
        constraints.append(regex(FORMAT_PATTERNS[variant["format"]]))
    if "minLength" in variant or "maxLength" in variant:
        constraints.append(f"/(?s:.{count_range(variant, 'minLength', 'maxLength')})/")
    if not constraints:
        return builder.free_text_through(closer, with_special=False)
    return builder.text_through(" & ".join(constraints), closer, padding)


def count_range(variant: Json, min_keyword: str, max_keyword: str, offset: int = 0) -> str:
    """The bounds as in `{2,5}`, less the offset."""
    low = variant.get(min_keyword, 0)
    high = variant.get(max_keyword)
    if not isinstance(low, int) or not isinstance(high, int | None):
        raise UnsupportedSchemaError(f"a malformed {min_keyword} or {max_keyword}")
    return f"{{{max(low - offset, 0)},{'' if high is None else high - offset}}}"


def _pattern_lexeme(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it is anchored, and its classes such as `\\d` are ASCII."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    is_anchored_at_end = re.search(r"(?<!\\)(\\\\)*\$\Z", pattern)
    after = "" if is_anchored_at_end else ANY_TEXT
    body = pattern[:-1] if is_anchored_at_end else pattern
    return f"({before} {regex(body.removeprefix('^'), ascii_classes='dw')} {after})"
