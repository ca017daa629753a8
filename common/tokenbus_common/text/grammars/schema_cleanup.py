"""Rewrites a client's JSON schema into a form that llguidance compiles."""

import re
from typing import Any

from tokenbus_common.text.grammars.patterns import to_rust_syntax

Json = dict[str, Any]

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


def clean_schema(schema: Any, *, strict: bool) -> Any:
    """With `strict`, the result allows nothing that the schema forbids. Without, it drops what would be refused."""
    if isinstance(schema, list):
        return [clean_schema(entry, strict=strict) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") == {}:  # zod's way to write `never`
        return False
    cleaned: Json = {}
    for keyword, value in schema.items():
        if value is None and keyword != "const":  # Go writes an empty list or map as null.
            continue
        if keyword in _KEYWORDS_WITH_SCHEMAS:
            cleaned[keyword] = clean_schema(value, strict=strict)
        elif keyword in KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            cleaned[keyword] = {name: clean_schema(entry, strict=strict) for name, entry in value.items()}
        elif keyword not in _ANNOTATIONS:
            cleaned[keyword] = value
    _update_old_keywords(cleaned)
    _clean_bounds(cleaned, strict)
    _clean_string_keywords(cleaned, strict)
    _require_discriminator(cleaned)
    _rewrite_property_names(cleaned)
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
    if str(schema.get("format")) not in FORMAT_PATTERNS:
        schema.pop("format", None)
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return
    if not _IRREGULAR.search(pattern):
        schema["pattern"] = to_rust_syntax(pattern)
    elif pattern == _PYDANTIC_DECIMAL:
        schema["pattern"] = r"^[+-]?[0-9]+(\.[0-9]+)?$"
    elif schema.get("format") == "email":  # zod repeats the format as a pattern with look-ahead.
        schema["pattern"] = f"^{FORMAT_PATTERNS['email']}$"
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


def _rewrite_property_names(schema: Json) -> None:
    """A record's keys may be any string, one of a list, or those of a pattern."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict):
        return
    constraints = names.keys() - {"type"}
    is_record = not schema.get("properties") and "patternProperties" not in schema
    if is_record and constraints == {"enum"} and isinstance(names["enum"], list):
        schema["properties"] = dict.fromkeys(map(str, names["enum"]), schema.get("additionalProperties", True))
        schema["additionalProperties"] = False
    elif is_record and constraints == {"pattern"}:
        schema["patternProperties"] = {str(names["pattern"]): schema.get("additionalProperties", True)}
        schema["additionalProperties"] = False
    elif constraints:
        return
    del schema["propertyNames"]
