"""Mistral's three forms. Each is written and forced as its template shows it, and all three are read.

[TOOL_CALLS][{"name": "book", "arguments": {...}}]
[TOOL_CALLS]book[CALL_ID]a1b2c3d4e[ARGS]{...}
[TOOL_CALLS]book[ARGS]{...}
"""

from dataclasses import dataclass

from tokenbus_common.text.grammars.arguments import json_arguments_grammar
from tokenbus_common.text.grammars.builder import GrammarBuilder, literal
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.parsing.calls import CALL_ID_LENGTH, CallCollector
from tokenbus_common.text.parsing.json_text import copy_json_arguments
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.tool_formats.interface import TOOL_NAME, Call, MarkedFormat
from tokenbus_common.text.tool_formats.json_calls import JsonList, read_json_calls

TOOL_CALLS = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"


def _read_any_form(stream: TextStream, calls: CallCollector) -> Parse[None]:
    yield from stream.accept(TOOL_CALLS)
    yield from stream.skip_space()
    name = yield from stream.read_run(TOOL_NAME)
    if not name:
        yield from read_json_calls(stream, calls)
        return
    if (yield from stream.accept(CALL_ID)):
        yield from stream.read_run(TOOL_NAME)
    yield from stream.accept(ARGS)
    yield from stream.skip_space()
    if (yield from stream.peek("{")):
        calls.begin(name)
        if (yield from copy_json_arguments(stream, calls.write)):
            calls.end()


@dataclass(frozen=True, kw_only=True)
class MistralList(JsonList):
    opener: str = TOOL_CALLS

    @property
    def markers(self) -> tuple[str, ...]:
        return (TOOL_CALLS, CALL_ID, ARGS)

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        return _read_any_form(stream, calls)


@dataclass(frozen=True, kw_only=True)
class MistralNamed(MarkedFormat):
    opener: str = TOOL_CALLS
    has_call_id: bool

    @property
    def markers(self) -> tuple[str, ...]:
        return (TOOL_CALLS, CALL_ID, ARGS)

    def write_calls(self, calls: list[Call]) -> str:
        written = []
        for call in calls:
            call_id = CALL_ID + call.id if self.has_call_id else ""
            written.append(TOOL_CALLS + call.name + call_id + ARGS + call.json_arguments)
        return "".join(written)

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        return _read_any_form(stream, calls)

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        after_name = builder.marker(ARGS)
        if self.has_call_id:  # These models do not always write an id.
            after_name = f"({builder.marker(CALL_ID)} /{'[A-Za-z0-9]' * CALL_ID_LENGTH}/)? {after_name}"
        bodies = (f"{literal(tool.name)} {after_name} {json_arguments_grammar(builder, tool)}" for tool in tools)
        call = builder.rule(" | ".join(bodies))
        return f"{call} ({builder.marker(TOOL_CALLS)} {call})*" if parallel else call
