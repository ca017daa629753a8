"""Rewrites a client's JSON schema into a form that llguidance compiles."""

import json
import re
from typing import Any
from urllib.parse import unquote

from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.patterns import to_rust_syntax

# The formats that llguidance enforces in JSON. JSON Schema takes any other for an annotation.
# The patterns serve the tool-call formats that write strings without quotes. Each allows only valid strings.
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += r"|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_TIME_SPAN = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DATE_SPAN = r"([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = r"[0-9a-fA-F]{1,4}"
_URI_TEXT = r"([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*"
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P({_DATE_SPAN}({_TIME_SPAN})?|{_TIME_SPAN}|[0-9]+W)",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@({_LABEL}\.)+[A-Za-z]{{2,}}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "ipv6": rf"({_HEX}:){{7}}{_HEX}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_KEYWORDS_WITH_SCHEMAS = {"items", "prefixItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf"}
KEYWORDS_WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# Look-around, back-references and word boundaries, which llguidance's regular expressions lack.
_IRREGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)(\\\\)*\\[1-9bBk]")
_MAX_BOUND = 9 * 10**18  # llguidance takes a number's bounds as 64-bit integers.
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
_SHORT_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_EMOJI_PARTS = r"[\p{Extended_Pictographic}\p{Emoji_Component}]*"
# zod repeats these formats as patterns with look-ahead. The keywords here take the place of such a pattern.
_RESTATED_FORMATS: dict[str, Json] = {
    "email": {"pattern": f"^{FORMAT_PATTERNS['email']}$"},
    "duration": {"pattern": f"^{FORMAT_PATTERNS['duration']}$"},
    "hostname": {"pattern": rf"^{_SHORT_LABEL}(\.{_SHORT_LABEL})*$", "maxLength": 253},
    "emoji": {"pattern": rf"^{_EMOJI_PARTS}[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}\u20E3]{_EMOJI_PARTS}$"},
}
# Each listed key of a record gets a copy of the value's schema, so nested records would grow exponentially.
MAX_RECORD_CHARS = 256 << 10  # of those copies, in one schema


def clean_schema(schema: Any, *, strict: bool) -> Any:
    """With `strict`, the result allows nothing that the schema forbids. Without, it drops what would be refused."""
    return _clean(schema, strict, _Records(schema))


def _clean(schema: Any, strict: bool, records: "_Records") -> Any:
    if isinstance(schema, list):
        return [_clean(entry, strict, records) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") == {}:  # zod's way to write `never`
        return False
    cleaned: Json = {}
    for keyword, value in schema.items():
        if value is None and keyword != "const":  # Go writes an empty list or map as null.
            continue
        if keyword in _KEYWORDS_WITH_SCHEMAS:
            cleaned[keyword] = _clean(value, strict, records)
        elif keyword in KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            cleaned[keyword] = {name: _clean(entry, strict, records) for name, entry in value.items()}
        elif keyword not in _ANNOTATIONS:
            cleaned[keyword] = value
    _update_old_keywords(cleaned)
    _clean_bounds(cleaned, strict)
    _clean_string_keywords(cleaned, strict)
    _require_discriminator(cleaned)
    records.rewrite(cleaned)
    if cleaned.get("uniqueItems") is False:
        del cleaned["uniqueItems"]
    if not strict and not str(cleaned.get("$ref", "#")).startswith("#") and "://" in str(cleaned["$ref"]):
        del cleaned["$ref"]  # No schema is fetched.
    if cleaned.pop("nullable", False) is True and isinstance(cleaned.get("type"), str):  # OpenAPI 3.0
        cleaned["type"] = [cleaned["type"], "null"]
    return cleaned


def _update_old_keywords(schema: Json) -> None:
    """Draft 7 writes a tuple as a list of `items`, and draft 4 writes an exclusive bound as a flag."""
    schema.pop("$schema", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema["items"] = schema.pop("additionalItems", True)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)


def _clean_bounds(schema: Json, strict: bool) -> None:
    """Schemas state the range of a machine type, such as float64. A strict one is narrowed to what can be enforced."""
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        bound = schema.get(keyword)
        if isinstance(bound, int | float) and sign * bound > _MAX_BOUND:
            del schema[keyword]
            if strict:
                schema[keyword] = sign * _MAX_BOUND


def _clean_string_keywords(schema: Json, strict: bool) -> None:
    format_name = str(schema.get("format"))
    if format_name not in FORMAT_PATTERNS:
        schema.pop("format", None)
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return
    if not _IRREGULAR.search(pattern):
        schema["pattern"] = to_rust_syntax(pattern)
    elif pattern == _PYDANTIC_DECIMAL:
        schema["pattern"] = r"^[+-]?[0-9]+(\.[0-9]+)?$"
    elif format_name in _RESTATED_FORMATS:
        del schema["pattern"]
        schema.update(_RESTATED_FORMATS[format_name] | schema)
    elif not strict:
        del schema["pattern"]


def _require_discriminator(schema: Json) -> None:
    """A tag with a default is not `required`, but pydantic needs it. With the tag, only one member can match."""
    discriminator = schema.pop("discriminator", None)
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    required = schema.get("required", [])
    if isinstance(tag, str) and isinstance(required, list) and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        schema["required"] = required if tag in required else [*required, tag]


class _Records:
    """Rewrites `propertyNames`, which llguidance lacks, in the records of one schema."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._num_copied_chars = 0

    def rewrite(self, schema: Json) -> None:
        """A record's keys may be any string, one of a list, or those of a pattern, a format or a length."""
        if not isinstance(schema.get("propertyNames"), dict):
            return
        names = {keyword: value for keyword, value in schema["propertyNames"].items() if keyword != "type"}
        if not names:
            del schema["propertyNames"]
            return
        if schema.get("properties") or "patternProperties" in schema:
            return
        value_schema = schema.get("additionalProperties", True)
        if pattern := _key_pattern(names):
            schema["patternProperties"] = {pattern: value_schema}
        elif properties := self._listed_properties(names, value_schema):
            schema["properties"] = properties
        else:
            return
        schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _listed_properties(self, names: Json, value_schema: Any) -> Json | None:
        if self._num_copied_chars > MAX_RECORD_CHARS:
            return None
        if names.keys() == {"$ref"}:  # pydantic's way to write `dict[Enum, ...]`
            target = resolve_reference(self._root, str(names["$ref"]))
            if not isinstance(target, dict):
                return None
            self._num_copied_chars += len(target)
            names = {keyword: target[keyword] for keyword in target.keys() - _ANNOTATIONS - {"type"}}
        keys = [names["const"]] if "const" in names else names.get("enum")
        if len(names) != 1 or not isinstance(keys, list):
            return None
        self._num_copied_chars += len(json.dumps(keys)) + len(keys) * len(json.dumps(value_schema))
        return dict.fromkeys(map(str, keys), value_schema) if self._num_copied_chars <= MAX_RECORD_CHARS else None


def _key_pattern(names: Json) -> str | None:
    if names.keys() - {"format"} == {"pattern"}:
        return str(names["pattern"])
    if names.keys() == {"format"}:
        return f"^({FORMAT_PATTERNS[names['format']]})$"
    if names.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def resolve_reference(root: Any, reference: str) -> Any:
    """The part of the schema that a local `$ref` points to, or None."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key)] if isinstance(node, list) else node[key]
    except (LookupError, TypeError, ValueError):
        return None
    return node
