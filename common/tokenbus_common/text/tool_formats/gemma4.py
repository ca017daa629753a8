"""Gemma 4's format: <|tool_call>call:book{city:<|"|>Bergen<|"|>,seats:2}<tool_call|>"""

import json
from dataclasses import dataclass
from typing import Any

from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.arguments import parameters_grammar, raw_string_grammar
from tokenbus_common.text.grammars.builder import GrammarBuilder, literal, one_of
from tokenbus_common.text.grammars.literals import LiteralGrammar
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.literals import RawQuoteReader
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.parsing.typed_value import copy_typed_literal
from tokenbus_common.text.tool_formats.interface import TOOL_NAME, Call, MarkedFormat

QUOTE = '<|"|>'
BEFORE_NAME = "call:"
CLOSER = "<tool_call|>"
_READER = RawQuoteReader(QUOTE)


class _Values(LiteralGrammar):
    constants = {True: ("true",), False: ("false",), None: ("null", "None")}
    key_regex = r"/[^:,{}\[\]<\s][^:,{}\[\]<\n]*/"

    def string(self, variant: Json) -> str:
        return f"{self.builder.marker(QUOTE)} {raw_string_grammar(self.builder, variant, QUOTE)}"

    def key_spellings(self, key: str) -> list[str]:
        return [key]


def _write_value(value: Any) -> str:
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, list):
        return "[" + ",".join(map(_write_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_value(value[key])}" for key in sorted(value)) + "}"
    return json.dumps(value)


@dataclass(frozen=True, kw_only=True)
class Gemma4(MarkedFormat):
    opener: str = "<|tool_call>"

    needs_parameter_types = True

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, CLOSER, QUOTE)

    def write_calls(self, calls: list[Call]) -> str:
        return "".join(self.opener + BEFORE_NAME + call.name + _write_value(call.arguments) + CLOSER for call in calls)

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        yield from stream.accept(self.opener)
        if not (yield from stream.accept_after_space(BEFORE_NAME)):
            return
        name = yield from stream.read_run(TOOL_NAME)
        if not name or not (yield from stream.accept_after_space("{")):
            return
        calls.begin(name)
        while not (yield from stream.accept_after_space("}")):
            key = yield from _READER.read_key(stream)
            if key is None or not (yield from copy_typed_literal(stream, _READER, calls.write_key(key), calls.write)):
                return
            yield from stream.accept_after_space(",")
        calls.end_object()
        yield from stream.accept_after_space(CLOSER)

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        bodies = [f"{literal(tool.name)} {_arguments_grammar(builder, tool)}" for tool in tools]
        call = builder.rule(f"{literal(BEFORE_NAME)} {one_of(*bodies)} {builder.marker(CLOSER)}")
        return f"{call} ({builder.marker(self.opener)} {call})*" if parallel else call


def _arguments_grammar(builder: GrammarBuilder, tool: ToolSchema) -> str:
    values = _Values(builder, tool)
    return builder.tool_rule(tool, lambda: f'"{{" {parameters_grammar(tool, values.members)} "}}"')
