"""The formats that write each argument between tags, with no quotes around a string: Qwen's XML, and GLM's."""

import json
from dataclasses import dataclass
from typing import Any

from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.arguments import (
    check_keywords,
    json_value_grammar,
    loosened_on_failure,
    other_key,
    parameters_grammar,
    raw_string_grammar,
)
from tokenbus_common.text.grammars.builder import SPACE, GrammarBuilder, literal, one_of
from tokenbus_common.text.grammars.members import members_grammar
from tokenbus_common.text.grammars.tool_schema import JSON_TYPES, ToolSchema
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.json_text import copy_json_value
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.parsing.typed_value import TypedValue
from tokenbus_common.text.tool_formats.interface import TOOL_NAME, Call, MarkedFormat


@dataclass(frozen=True, kw_only=True)
class XmlCalls(MarkedFormat):
    """opener, before_name, the name, after_name, {an argument}, after_arguments, closer

    An argument is: key_opener, the key, key_closer, value_opener, the value, value_closer.
    """

    closer: str
    before_name: str = ""
    after_name: str = ""
    after_arguments: str = ""
    key_opener: str
    key_closer: str
    value_opener: str = ""
    value_closer: str
    newline: str  # follows the tags
    padding: str = ""  # stands on both sides of a value, and is no part of it

    needs_parameter_types = True

    @property
    def markers(self) -> tuple[str, ...]:
        tags = (self.key_opener, self.key_closer, self.value_opener, self.value_closer)
        return (self.opener, self.closer, self.before_name, self.after_arguments, *tags)

    @property
    def _before_name(self) -> str:
        return self.newline + self.before_name if self.before_name else ""

    @property
    def _after_arguments(self) -> str:
        return self.after_arguments + self.newline if self.after_arguments else ""

    @property
    def _before_value(self) -> str:
        return self.key_closer + (self.newline + self.value_opener if self.value_opener else "") + self.padding

    def write_calls(self, calls: list[Call]) -> str:
        return self.newline.join(map(self._write_call, calls))

    def _write_call(self, call: Call) -> str:
        text = self.opener + self._before_name + call.name + self.after_name + self.newline
        for key, value in call.arguments.items():
            value_text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text += self.key_opener + key + self._before_value + value_text
            text += self.padding + self.value_closer + self.newline
        return text + self._after_arguments + self.closer

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        yield from stream.accept(self.opener)
        if self.before_name and not (yield from stream.accept_after_space(self.before_name)):
            return
        yield from stream.skip_space()
        name = yield from stream.read_run(TOOL_NAME)
        yield from stream.accept(self.after_name)
        yield from stream.skip_space()
        if not name or not (yield from stream.peek(self.key_opener, self.after_arguments, self.closer)):
            return
        calls.begin(name)
        while (yield from stream.accept_after_space(self.key_opener)):
            if not (yield from self._read_argument(stream, calls)):
                return
        if not (yield from stream.peek(self.after_arguments, self.closer)) and stream.was_cut:
            yield from stream.copy_until((), lambda text: None)
            return
        calls.end_object()
        yield from stream.accept(self.after_arguments)
        yield from stream.accept_after_space(self.closer)

    def _read_argument(self, stream: TextStream, calls: CallCollector) -> Parse[bool]:
        key: list[str] = []
        if not (yield from stream.copy_through((self.key_closer,), key.append)):
            return False
        if self.value_opener:
            yield from stream.accept_after_space(self.value_opener)
        yield from stream.accept(self.padding)
        types = calls.write_key("".join(key))
        value = TypedValue(types, calls.write)
        if types and "string" not in types and (yield from stream.peek("[", "{")):
            yield from copy_json_value(stream, value.add)  # A string in it may hold the closing tag.
        if not (yield from stream.copy_through((self.padding + self.value_closer, self.value_closer), value.add)):
            return False
        value.finish()
        return True

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        after_name = literal(self.after_name + self.newline)
        bodies = (f"{literal(tool.name)} {after_name} {self._arguments_grammar(builder, tool)}" for tool in tools)
        closing = f"{builder.marker(self._after_arguments)} {builder.marker(self.closer)}"
        call = builder.rule(f"{builder.marker(self._before_name)} {one_of(*bodies)} {closing}")
        more_calls = f"({SPACE} {builder.marker(self.opener)} {call})*" if parallel else ""
        return f"{call} {more_calls} {SPACE}"

    def _arguments_grammar(self, builder: GrammarBuilder, tool: ToolSchema) -> str:
        def argument(key: str, schema: Any) -> str:
            value = loosened_on_failure(tool, lambda part: self._value_grammar(builder, tool, part), schema)
            key_tags = f"{builder.marker(self.key_opener)} {key} {builder.marker(self._before_value)}"
            return f"{key_tags} {value} {literal(self.newline)}"

        def member(key: str, schema: Any) -> str:
            return argument(literal(key), schema)

        def extra_member(declared_keys: list[str], schema: Any) -> str:
            return argument(other_key(builder, r"/[^<>\n]+/", map(literal, declared_keys)), schema)

        return parameters_grammar(tool, lambda schema: members_grammar(builder, schema, member, extra_member, ""))

    def _value_grammar(self, builder: GrammarBuilder, tool: ToolSchema, schema: Any) -> str:
        """A value and the tag that closes it."""
        variants = tool.variants(schema)
        if len(variants) == len(JSON_TYPES) and all(variant.keys() == {"type"} for variant in variants):
            variants = [{"type": "string"}]  # Any value is allowed, so any text is.
        strings = [variant for variant in variants if variant["type"] == "string"]
        others = [variant for variant in variants if variant["type"] != "string"]
        alternatives = []
        for variant in strings:
            check_keywords(tool, variant)
            alternatives.append(raw_string_grammar(builder, variant, self.value_closer, self.padding))
        if others:
            values = [json_value_grammar(builder, tool, others[0] if len(others) == 1 else {"anyOf": others})]
            values += [literal(spelling) for variant in others for spelling in _python_spellings(variant)]
            alternatives.append(f"{one_of(*values)} {literal(self.padding)} {builder.marker(self.value_closer)}")
        return builder.rule(" | ".join(alternatives))


def _python_spellings(variant: Json) -> list[str]:
    """Qwen's templates write the constants as Python prints them, and so its models may."""
    if variant["type"] == "boolean":
        return [str(value) for value in variant.get("enum", [True, False])]
    return ["None"] if variant["type"] == "null" else []
