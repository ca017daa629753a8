"""A tool's parameter schema, taken apart for the tool-call formats that do not write the arguments as one JSON text."""

import itertools
from dataclasses import dataclass
from typing import Any

from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.schema_cleanup import KEYWORDS_WITH_NAMED_SCHEMAS, clean_schema, resolve_reference
from tokenbus_common.text.parsing.typed_value import json_type

JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
MAX_VARIANTS = 256  # of one value
MAX_EXPANSIONS = 1024  # of references and combinations, for one value


class UnsupportedSchemaError(Exception):
    """The message names what cannot be enforced."""


@dataclass(frozen=True)
class ToolSchema:
    name: str
    parameters: Json  # cleaned
    strict: bool

    @classmethod
    def of(cls, name: str, parameters: Json, *, strict: bool) -> "ToolSchema":
        return cls(name, {**(clean_schema(parameters, strict=strict) or {}), "type": "object"}, strict)

    def variants(self, schema: Any) -> list[Json]:
        """Schemas of which a value must match one. Each has a single `type`, and no reference or combination."""
        try:
            expanded = self._expand(schema, itertools.count())
            variants = [variant for plain in expanded for variant in _split_by_type(plain)]
        except (TypeError, AttributeError, KeyError, ValueError, RecursionError):
            raise UnsupportedSchemaError("a malformed or circular schema") from None
        if not variants:
            raise UnsupportedSchemaError("a schema that allows no value")
        return variants

    def parameter_types(self) -> dict[str, list[str]]:
        """The JSON types of each parameter whose schema restricts them."""
        types: dict[str, set[str]] = {}
        for variant in self._variants_or_none(self.parameters):
            properties = variant.get("properties")
            for name, schema in properties.items() if isinstance(properties, dict) else ():
                types.setdefault(name, set()).update(each["type"] for each in self._variants_or_none(schema))
        return {name: sorted(allowed) for name, allowed in types.items() if not allowed.issuperset(JSON_TYPES)}

    def standalone(self, schema: Any) -> Json:
        """A part of the parameter schema, with the definitions that it refers to."""
        names: dict[str, str] = {}  # by reference
        unresolved: list[str] = []

        def rewrite(node: Any) -> Any:
            if isinstance(node, list):
                return [rewrite(entry) for entry in node]
            if not isinstance(node, dict):
                return node
            copy = dict(node)
            for keyword, value in node.items():
                if keyword in KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
                    copy[keyword] = {name: rewrite(entry) for name, entry in value.items()}
                elif keyword not in ("const", "enum"):
                    copy[keyword] = rewrite(value)
            if isinstance(reference := node.get("$ref"), str):
                if reference not in names:
                    names[reference] = f"d{len(names)}"
                    unresolved.append(reference)
                copy["$ref"] = f"#/$defs/{names[reference]}"
            return copy

        def without_definitions(node: Any) -> Any:
            if not isinstance(node, dict):
                return node
            return {key: value for key, value in node.items() if key not in ("$defs", "definitions", "$id")}

        if schema is True:
            return {}
        if not isinstance(schema, dict):
            raise UnsupportedSchemaError("a schema that is not an object")
        result: Json = rewrite(without_definitions(schema))
        while unresolved:
            reference = unresolved.pop()
            result.setdefault("$defs", {})[names[reference]] = rewrite(without_definitions(self._resolve(reference)))
        return result

    def _variants_or_none(self, schema: Any) -> list[Json]:
        try:
            return self.variants(schema)
        except UnsupportedSchemaError:
            return []

    def _resolve(self, reference: str) -> Any:
        node = resolve_reference(self.parameters, reference)
        if node is None:
            raise UnsupportedSchemaError(f"the reference {reference[:100]}")
        return node

    def _expand(self, schema: Any, counter: "itertools.count[int]") -> list[Json]:
        if next(counter) > MAX_EXPANSIONS:
            raise UnsupportedSchemaError(f"a value of over {MAX_EXPANSIONS} references and combinations")
        if isinstance(schema, bool):
            return [{}] if schema else []
        factors = [self._expand(part, counter) for part in schema.get("allOf", [])]
        if "$ref" in schema:
            factors.append(self._expand(self._resolve(schema["$ref"]), counter))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                factors.append([plain for part in schema[keyword] for plain in self._expand(part, counter)])
        if self.strict and "oneOf" in schema and not _exclude_each_other(factors[-1]):
            raise UnsupportedSchemaError("a oneOf whose members overlap")

        combinations = ("$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions")
        results = [{key: value for key, value in schema.items() if key not in combinations}]
        for factor in factors:
            if len(results) * len(factor) > MAX_VARIANTS:
                raise UnsupportedSchemaError(f"a value of over {MAX_VARIANTS} variants")
            results = [self._intersect(first, second) for first in results for second in factor]
        return results

    def _intersect(self, first: Json, second: Json) -> Json:
        merged = {**first, **second}
        for keyword in first.keys() & second.keys():
            if first[keyword] == second[keyword]:
                continue
            if keyword == "required":
                merged[keyword] = [*first[keyword], *second[keyword]]
            elif keyword == "type":
                merged[keyword] = [name for name in _types_of(first) if name in _types_of(second)]
            elif keyword == "properties":
                merged[keyword] = {**first[keyword], **second[keyword]}
                for name in first[keyword].keys() & second[keyword].keys():
                    merged[keyword][name] = {"allOf": [first[keyword][name], second[keyword][name]]}
            elif self.strict:
                raise UnsupportedSchemaError(f"two values of {keyword} for one value")
        return merged


def _types_of(schema: Json) -> list[str]:
    declared = schema.get("type", JSON_TYPES)
    return [declared] if isinstance(declared, str) else list(declared)


def _split_by_type(schema: Json) -> list[Json]:
    """A `const` becomes an `enum` of one value."""
    types = _types_of(schema)
    if not set(types) <= {*JSON_TYPES, "integer"}:
        raise UnsupportedSchemaError(f"the type {str(schema['type'])[:100]}")
    if "const" not in schema and "enum" not in schema:
        return [{**schema, "type": name} for name in types]
    values_by_type: dict[str, list[Any]] = {}
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        name = json_type(value)
        if name in types or (name == "integer" and "number" in types):
            values_by_type.setdefault(name, []).append(value)
    return [{"type": name, "enum": values} for name, values in values_by_type.items()]


def _exclude_each_other(schemas: list[Json]) -> bool:
    """Whether each two differ in their type, or in a constant that both require."""
    kinds = [{"number" if name == "integer" else name for name in _types_of(schema)} for schema in schemas]
    tags = list(map(_required_constants, schemas))
    for first, second in itertools.combinations(range(len(schemas)), 2):
        has_other_tag = any(tags[second].get(name, value) != value for name, value in tags[first].items())
        if kinds[first] & kinds[second] and not has_other_tag:
            return False
    return True


def _required_constants(schema: Json) -> dict[str | None, Any]:
    """By property. The schema's own constant is under None."""
    properties = {None: schema} | {name: schema.get("properties", {}).get(name) for name in schema.get("required", [])}
    return {name: each["const"] for name, each in properties.items() if isinstance(each, dict) and "const" in each}
