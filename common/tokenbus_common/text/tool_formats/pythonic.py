"""The formats that write calls as a Python list: <|tool_call_start|>[book(city="Bergen", seats=2)]<|tool_call_end|>"""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenbus_common.json_types import Json
from tokenbus_common.text.grammars.arguments import other_key, parameters_grammar
from tokenbus_common.text.grammars.builder import COMMA, GrammarBuilder, literal, one_of
from tokenbus_common.text.grammars.literals import LiteralGrammar
from tokenbus_common.text.grammars.members import members_grammar
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.literals import PythonReader
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.parsing.typed_value import copy_typed_literal
from tokenbus_common.text.tool_formats.interface import TOOL_NAME, Call, MarkedFormat

_KEYWORD = re.compile(r"[^=(),]*")
_ANY_STRING = r"""/"([^"\\\n]|\\.)*"|'([^'\\\n]|\\.)*'/"""
_READER = PythonReader()


def _spellings(text: str) -> list[str]:
    return list(dict.fromkeys([json.dumps(text, ensure_ascii=False), repr(text)]))


class _Values(LiteralGrammar):
    constants = {True: ("True", "true"), False: ("False", "false"), None: ("None", "null")}
    key_regex = r"""/"[^"\\\n]*"|'[^'\\\n]*'/"""

    def string(self, variant: Json) -> str:
        if "enum" in variant:
            return one_of(*(literal(spelling) for value in variant["enum"] for spelling in _spellings(value)))
        if variant.keys() & {"pattern", "format", "minLength", "maxLength"}:
            return self.builder.json(variant, strict=self.tool.strict)  # A JSON string is a Python string too.
        return self.builder.terminal(_ANY_STRING)

    def key_spellings(self, key: str) -> list[str]:
        return _spellings(key)

    def keyword_arguments(self, variant: Json) -> str:
        def member(key: str, schema: Any) -> str:
            return f'{literal(key)} "=" {self.value(schema)}'

        def extra_member(declared_keys: list[str], schema: Any) -> str:
            key = other_key(self.builder, "/[A-Za-z_][A-Za-z0-9_]*/", map(literal, declared_keys))
            return f'{key} "=" {self.value(schema)}'

        return members_grammar(self.builder, variant, member, extra_member, COMMA)


def _write_call(call: Call) -> str:
    arguments = []
    for key, value in call.arguments.items():
        arguments.append(f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)}")
    return f"{call.name}({', '.join(arguments)})"


@dataclass(frozen=True, kw_only=True)
class Pythonic(MarkedFormat):
    """With `is_bare`, the opener is the list's own bracket."""

    closer: str = ""
    is_bare: bool = False

    needs_parameter_types = True

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer)

    @property
    def _bracket(self) -> str:
        return "" if self.is_bare else "["

    def write_calls(self, calls: list[Call]) -> str:
        return f"{self.opener}{self._bracket}{', '.join(map(_write_call, calls))}]{self.closer}"

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        yield from stream.accept(self.opener)
        yield from stream.accept_after_space(self._bracket)
        while True:
            yield from stream.skip_space()
            name = yield from stream.read_run(TOOL_NAME)
            is_name = name in calls.tools if self.is_bare else bool(name)
            if not is_name or not (yield from stream.accept("(")):
                return
            calls.begin(name)
            if not (yield from self._read_arguments(stream, calls)):
                return
            yield from stream.accept_after_space(",")
            if (yield from stream.accept_after_space("]", self.closer)):
                yield from stream.accept_after_space(self.closer)
                return

    def _read_arguments(self, stream: TextStream, calls: CallCollector) -> Parse[bool]:
        while not (yield from stream.accept_after_space(")")):
            key = yield from stream.read_run(_KEYWORD)
            if not (yield from stream.accept("=")):
                return False
            if not (yield from copy_typed_literal(stream, _READER, calls.write_key(key.strip()), calls.write)):
                return False
            yield from stream.accept_after_space(",")
        calls.end_object()
        return True

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        rest = self._after_first_call(builder, tools, parallel)
        return f"{literal(self._bracket)} {self._call_grammar(builder, tools)} {rest}"

    def text_or_calls_grammar(
        self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool, reserved: tuple[str, ...]
    ) -> str:
        if not self.is_bare:
            return super().text_or_calls_grammar(builder, tools, parallel, reserved)
        alternatives = [builder.free_text(reserved)]
        rest = self._after_first_call(builder, tools, parallel)
        for tool in tools:
            header = builder.free_text_through(f"[{tool.name}(", reserved)
            alternatives.append(f"{header} {self._arguments_grammar(builder, tool)} {rest}")
        return one_of(*alternatives)

    def _after_first_call(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        more_calls = f"({COMMA} {self._call_grammar(builder, tools)})*" if parallel else ""
        return builder.rule(f'{more_calls} "]" {builder.marker(self.closer)}')

    def _call_grammar(self, builder: GrammarBuilder, tools: list[ToolSchema]) -> str:
        return builder.rule(
            " | ".join(f'{literal(tool.name)} "(" {self._arguments_grammar(builder, tool)}' for tool in tools)
        )

    def _arguments_grammar(self, builder: GrammarBuilder, tool: ToolSchema) -> str:
        values = _Values(builder, tool)
        return builder.tool_rule(tool, lambda: f'{parameters_grammar(tool, values.keyword_arguments)} ")"')
