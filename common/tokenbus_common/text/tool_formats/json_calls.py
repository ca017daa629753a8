"""The formats that write a whole call as a JSON object: {"name": "book", "arguments": {"city": "Bergen"}}"""

import json
from dataclasses import dataclass

from tokenbus_common.text.grammars.arguments import json_arguments_grammar
from tokenbus_common.text.grammars.builder import COLON, COMMA, SPACE, GrammarBuilder, literal, one_of
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.json_text import copy_json_arguments, copy_json_value, read_json_string
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.tool_formats.interface import Call, MarkedFormat

PYTHON_TAG = "<|python_tag|>"


def write_json_call(call: Call, arguments_key: str = "arguments") -> str:
    return json.dumps({"name": call.name, arguments_key: call.arguments}, ensure_ascii=False)


def read_json_call(stream: TextStream, calls: CallCollector, is_bare: bool = False) -> Parse[bool]:
    """Reads one object, with its keys in any order. Returns whether it was a whole call."""
    if not (yield from stream.accept_after_space("{")):
        return False
    name = None
    early_arguments: list[str] = []  # Arguments that come ahead of the name cannot stream.
    has_streamed = False
    while key := (yield from _read_key(stream)):
        is_arguments = key in ("arguments", "parameters") and not (has_streamed or early_arguments)
        if key == "name" and name is None:
            name = yield from read_json_string(stream)
            is_complete = bool(name) and (name in calls.tools or not is_bare)
        elif is_arguments and name:
            calls.begin(name)
            has_streamed = True
            is_complete = yield from copy_json_arguments(stream, calls.write)
            if is_complete:
                calls.end()
        elif is_arguments:
            is_complete = yield from copy_json_arguments(stream, early_arguments.append)
        else:
            is_complete = (key in ("type", "id") or not is_bare) and (yield from copy_json_value(stream, _discard))
        if not is_complete:
            return False
        yield from stream.accept_after_space(",")
    is_closed = yield from stream.accept("}")
    if has_streamed:
        return True
    if not (name and is_closed and (early_arguments or not is_bare)):
        return False
    calls.begin(name)
    calls.write("".join(early_arguments) or "{}")
    calls.end()
    return True


def read_json_calls(stream: TextStream, calls: CallCollector) -> Parse[bool]:
    """Reads one call, or a list of them. Returns whether all were whole."""
    is_list = yield from stream.accept_after_space("[")
    while (yield from read_json_call(stream, calls)):
        if not is_list or (yield from stream.accept_after_space(",", "]")) != ",":
            return True
    return False


def json_call_grammar(builder: GrammarBuilder, tools: list[ToolSchema], arguments_key: str = "arguments") -> str:
    """The lexemes are those of any JSON, so that a call and a JSON reply can begin alike."""
    return builder.rule(f'"{{" {_string("name")} {COLON} {_from_name_on(builder, tools, arguments_key)}')


def _from_name_on(builder: GrammarBuilder, tools: list[ToolSchema], arguments_key: str) -> str:
    key = f"{COMMA} {_string(arguments_key)} {COLON}"
    return builder.rule(
        " | ".join(f'{_string(tool.name)} {key} {json_arguments_grammar(builder, tool)} "}}"' for tool in tools)
    )


def _string(text: str) -> str:
    return literal(json.dumps(text))


def _read_key(stream: TextStream) -> Parse[str | None]:
    yield from stream.skip_space()
    key = yield from read_json_string(stream)
    if not key or not (yield from stream.accept_after_space(":")):
        return None
    yield from stream.skip_space()
    return key


def _discard(text: str) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class TaggedJson(MarkedFormat):
    """Each call stands between the opener and the closer, as Hermes, Qwen3 and Granite 4 write it."""

    closer: str

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer)

    def write_calls(self, calls: list[Call]) -> str:
        return "\n".join(f"{self.opener}\n{write_json_call(call)}\n{self.closer}" for call in calls)

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        yield from stream.accept(self.opener)
        if (yield from read_json_calls(stream, calls)):
            yield from stream.accept_after_space(self.closer)

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        call = builder.rule(f'"\\n"? {json_call_grammar(builder, tools)} "\\n"? {builder.marker(self.closer)}')
        more_calls = f"({SPACE} {builder.marker(self.opener)} {call})*" if parallel else ""
        return f"{call} {more_calls} {SPACE}"


@dataclass(frozen=True, kw_only=True)
class JsonList(MarkedFormat):
    """One list of all calls follows the opener, as Mistral Nemo, Granite 3 and Phi-4-mini write it."""

    closer: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.openers, self.closer)

    def write_calls(self, calls: list[Call]) -> str:
        return f"{self.opener}[{', '.join(map(write_json_call, calls))}]{self.closer}"

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        yield from stream.accept(*self.openers)
        if (yield from read_json_calls(stream, calls)):
            yield from stream.accept_after_space(self.closer)

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        call = json_call_grammar(builder, tools)
        more_calls = f"({COMMA} {call})*" if parallel else ""
        return f'" "? "[" {call} {more_calls} "]" {builder.marker(self.closer)}'


@dataclass(frozen=True, kw_only=True)
class Granite3(JsonList):
    """Granite 3.1 opens its calls with the text <tool_call>, though its template asks for the token."""

    opener: str = "<|tool_call|>"

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, "<tool_call>")

    def calls_grammar(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        return f"{one_of(*map(builder.marker, self.openers))} {self.grammar_after_opener(builder, tools, parallel)}"

    def text_or_calls_grammar(
        self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool, reserved: tuple[str, ...]
    ) -> str:
        reserved = (*self.openers, *reserved)
        text_and_opener = one_of(*(builder.free_text_through(opener, reserved) for opener in self.openers))
        calls = self.grammar_after_opener(builder, tools, parallel)
        return f"({builder.free_text(reserved)} | {text_and_opener} {calls})"


@dataclass(frozen=True, kw_only=True)
class Llama3(MarkedFormat):
    """A call has no marker, or follows <|python_tag|>: {"name": "book", "parameters": {"city": "Bergen"}}"""

    opener: str = PYTHON_TAG
    is_bare = True

    @property
    def openers(self) -> tuple[str, ...]:
        return (PYTHON_TAG, "{")

    @property
    def markers(self) -> tuple[str, ...]:
        return (PYTHON_TAG,)

    def write_calls(self, calls: list[Call]) -> str:
        return "; ".join(write_json_call(call, "parameters") for call in calls)

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        has_tag = yield from stream.accept(PYTHON_TAG)
        if (yield from read_json_call(stream, calls, is_bare=not has_tag)):
            yield from stream.accept_after_space(";")

    def grammar_after_opener(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        return f"{json_call_grammar(builder, tools, 'parameters')} {self._more_calls(builder, tools, parallel)}"

    def calls_grammar(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        return self.grammar_after_opener(builder, tools, parallel)

    def text_or_calls_grammar(
        self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool, reserved: tuple[str, ...]
    ) -> str:
        """Besides the tag, a reply's first key "name" opens a call. Later in a reply, a real tool's name does."""
        more_calls = self._more_calls(builder, tools, parallel)
        first_key = builder.rule(r'/\s?\s?[{]\s*"name":/', "[lazy]")
        alternatives = [
            super().text_or_calls_grammar(builder, tools, parallel, reserved),
            f'{first_key} " "? {_from_name_on(builder, tools, "parameters")} {more_calls}',
        ]
        for tool in tools:
            if tool.strict:
                header = builder.free_text_through(f'{{"name": "{tool.name}", "parameters":', (PYTHON_TAG, *reserved))
                alternatives.append(f'{header} " "? {json_arguments_grammar(builder, tool)} "}}" {more_calls}')
        return one_of(*alternatives)

    def _more_calls(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        return f'("; " {json_call_grammar(builder, tools, "parameters")})*' if parallel else ""
