"""The formats that write the tool's name between markers, and then the arguments as JSON: DeepSeek's and Kimi's."""

from dataclasses import dataclass

from tokenbus_common.text.grammars.arguments import json_arguments_grammar
from tokenbus_common.text.grammars.builder import GrammarBuilder, literal
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.json_text import copy_json_arguments
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.tool_formats.interface import TOOL_NAME, Call, MarkedFormat


@dataclass(frozen=True, kw_only=True)
class HeadedJson(MarkedFormat):
    """opener, {before_name, the name, after_name, the arguments, after_arguments}, closer"""

    before_name: str
    after_name: str
    after_arguments: str
    closer: str
    separator: str = ""
    is_numbered: bool = False  # The name is followed by a colon and the number of the call.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.before_name, self.after_name, self.after_arguments, self.closer)

    def write_calls(self, calls: list[Call]) -> str:
        written = []
        for index, call in enumerate(calls):
            name = f"{call.name}:{index}" if self.is_numbered else call.name
            written.append(self.before_name + name + self.after_name + call.json_arguments + self.after_arguments)
        return self.opener + self.separator.join(written) + self.closer

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        yield from stream.accept(self.opener)
        while (yield from stream.accept_after_space(self.before_name)):
            name = yield from stream.read_run(TOOL_NAME)
            if self.is_numbered and (yield from stream.accept(":")):
                yield from stream.read_run(TOOL_NAME)
            if not name or not (yield from stream.accept_after_space(self.after_name.strip())):
                return
            calls.begin(name)
            yield from stream.skip_space()
            if not (yield from copy_json_arguments(stream, calls.write)):
                return
            calls.end()
            yield from stream.accept_after_space(self.after_arguments.strip())
        yield from stream.accept(self.closer)

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        after_name = ("/:[0-9][0-9]?[0-9]?[0-9]?/ " if self.is_numbered else "") + builder.marker(self.after_name)
        bodies = (f"{literal(tool.name)} {after_name} {json_arguments_grammar(builder, tool)}" for tool in tools)
        call = builder.rule(
            f"{builder.marker(self.before_name)} ({' | '.join(bodies)}) {builder.marker(self.after_arguments)}"
        )
        more_calls = f"({literal(self.separator)} {call})*" if parallel else ""
        return f"{call} {more_calls} {builder.marker(self.closer)}"
