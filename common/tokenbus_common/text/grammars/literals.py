"""The grammar of values that are written like JSON but with other quotes, as Python and Gemma write them."""

import json
from abc import ABC, abstractmethod
from typing import Any

from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.arguments import check_keywords, count_range, loosened_on_failure, other_key
from tokenbus_common.text.grammars.builder import COLON, COMMA, GrammarBuilder, literal, one_of
from tokenbus_common.text.grammars.members import members_grammar
from tokenbus_common.text.grammars.tool_schema import ToolSchema, UnsupportedSchemaError

MAX_VALUE_RULES = 4096  # for one tool


class LiteralGrammar(ABC):
    """Lists, objects, numbers and constants, for one tool. A subclass says how strings and keys are written."""

    constants: dict[bool | None, tuple[str, ...]]  # the spellings of true, false and null
    key_regex: str

    def __init__(self, builder: GrammarBuilder, tool: ToolSchema) -> None:
        self.builder = builder
        self.tool = tool
        self._rules: dict[str, str] = {}  # by schema, so that a schema can refer to itself

    @abstractmethod
    def string(self, variant: Json) -> str: ...

    @abstractmethod
    def key_spellings(self, key: str) -> list[str]: ...

    def value(self, schema: Any) -> str:
        schema_text = json.dumps(schema)
        if schema_text not in self._rules:
            self.builder.may_repeat |= '"$ref"' in schema_text
            name = self.builder.new_name()
            self._rules[schema_text] = name
            self.builder.define(name, loosened_on_failure(self.tool, self._variants, schema))
        return self._rules[schema_text]

    def members(self, variant: Json) -> str:
        def member(key: str, schema: Any) -> str:
            return f"{self._key(key)} {COLON} {self.value(schema)}"

        def extra_member(declared_keys: list[str], schema: Any) -> str:
            key = other_key(self.builder, self.key_regex, map(self._key, declared_keys))
            return f"{key} {COLON} {self.value(schema)}"

        return members_grammar(self.builder, variant, member, extra_member, COMMA)

    def _key(self, key: str) -> str:
        return one_of(*(literal(spelling) or '""' for spelling in self.key_spellings(key)))

    def _variants(self, schema: Any) -> str:
        if schema is not True and len(self._rules) > MAX_VALUE_RULES:
            raise UnsupportedSchemaError(f"a schema of over {MAX_VALUE_RULES} values")
        return one_of(*map(self._variant, self.tool.variants(schema)))

    def _variant(self, variant: Json) -> str:
        check_keywords(self.tool, variant)
        match variant["type"]:
            case "string":
                return self.string(variant)
            case "number" | "integer":
                return self.builder.json(variant, strict=self.tool.strict)
            case "null":
                return one_of(*map(literal, self.constants[None]))
            case "boolean":
                values = variant.get("enum", [True, False])
                return one_of(*(literal(spelling) for value in values for spelling in self.constants[value]))
            case _ if "enum" in variant:
                return one_of(*(self.value(_schema_of_constant(value)) for value in variant["enum"]))
            case "array":
                return f'"[" {self._items(variant)} "]"'
            case _:
                return f'"{{" {self.members(variant)} "}}"'

    def _items(self, variant: Json) -> str:
        """A tuple's leading items are all written."""
        count_range(variant, "minItems", "maxItems")  # This checks the bounds' types.
        prefix = variant.get("prefixItems", [])
        if not isinstance(prefix, list):
            raise UnsupportedSchemaError("malformed prefixItems")
        max_items = variant.get("maxItems")
        items = [self.value(schema) for schema in prefix[:max_items]]
        rest = variant.get("items", not prefix or variant.get("minItems", 0) > len(prefix))
        if rest is False or len(items) == max_items:
            return f" {COMMA} ".join(items)
        items = items or [self.value(rest)]
        expression = f" {COMMA} ".join(items)
        if len(items) != max_items:
            more = count_range(variant, "minItems", "maxItems", offset=len(items))
            expression += f" ({COMMA} {self.value(rest)}){'*' if more == '{0,}' else more}"
        return expression if prefix or variant.get("minItems") else f"({expression})?"


def _schema_of_constant(value: list[Any] | Json) -> Json:
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [{"const": item} for item in value], "items": False}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
