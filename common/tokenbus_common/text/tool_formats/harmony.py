"""gpt-oss's harmony format, in which a reply is a run of messages, each on a channel.

<|channel|>analysis<|message|>Reasoning.<|end|><|start|>assistant<|channel|>final<|message|>Content.
<|channel|>commentary to=functions.book <|constrain|>json<|message|>{"city": "Bergen"}
"""

import re
from dataclasses import dataclass

from tokenbus_common.text.grammars.arguments import json_arguments_grammar
from tokenbus_common.text.grammars.builder import GrammarBuilder, literal, one_of
from tokenbus_common.text.grammars.tool_schema import ToolSchema
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.json_text import copy_json_arguments
from tokenbus_common.text.parsing.stream import Parse, Sink, TextStream
from tokenbus_common.text.tool_formats.interface import Call, ToolFormat

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
NEXT_MESSAGE = START + "assistant"
RECIPIENT = " to=functions."
_ENDS = (END, "<|call|>", "<|return|>")
_HEADER_STARTS = (START, CHANNEL, RECIPIENT.strip())
_RECIPIENT_NAME = re.compile(r"to=(?:functions\.)?([A-Za-z0-9_.-]+)")


@dataclass(frozen=True, kw_only=True)
class Harmony(ToolFormat):
    opener: str = CHANNEL

    @property
    def markers(self) -> tuple[str, ...]:
        return (START, CHANNEL, CONSTRAIN, MESSAGE, *_ENDS)

    def write_calls(self, calls: list[Call]) -> str:
        written = [f"{RECIPIENT}{call.name}{CHANNEL}commentary json{MESSAGE}{call.json_arguments}" for call in calls]
        return (END + NEXT_MESSAGE).join(written)

    def read_messages(self, stream: TextStream, calls: CallCollector, reasoning: Sink, content: Sink) -> Parse[None]:
        """Reads a whole reply. Text with no header continues a message that the prompt has begun."""
        while not stream.has_ended:
            space = yield from stream.skip_space()
            header: list[str] = []
            if (yield from stream.peek(*_HEADER_STARTS)):
                if not (yield from stream.copy_through((MESSAGE,), header.append)):
                    return
            else:
                content(space)
            header_text = "".join(header)
            if recipient := _RECIPIENT_NAME.search(header_text):
                yield from self._read_call(stream, calls, recipient[1])
            else:
                yield from stream.copy_through(_ENDS, reasoning if CHANNEL + "analysis" in header_text else content)

    def read_calls(self, stream: TextStream, calls: CallCollector) -> Parse[None]:
        return self.read_messages(stream, calls, lambda text: None, lambda text: None)

    def _read_call(self, stream: TextStream, calls: CallCollector, name: str) -> Parse[None]:
        calls.begin(name)
        yield from stream.skip_space()
        if (yield from copy_json_arguments(stream, calls.write)):
            calls.end()
        yield from stream.copy_through(_ENDS, lambda text: None)

    def calls_grammar(self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool) -> str:
        """The recipient stands before or after the channel. The model ends its reply after one call."""
        commentary = f'{builder.marker(CHANNEL)} "commentary"'
        before_arguments = f'(" "? {builder.marker(CONSTRAIN)} "json" | " json")? {builder.marker(MESSAGE)}'
        recipient_first = []
        channel_first = []
        for tool in tools:
            body = builder.rule(f"{before_arguments} {json_arguments_grammar(builder, tool)}")
            recipient_first.append(f"{literal(tool.name)} {commentary} {body}")
            channel_first.append(f"{literal(tool.name)} {body}")
        recipient = literal(RECIPIENT)
        return builder.rule(
            f"{recipient} {one_of(*recipient_first)} | {commentary} {recipient} {one_of(*channel_first)}"
        )

    def text_or_calls_grammar(
        self, builder: GrammarBuilder, tools: list[ToolSchema], parallel: bool, reserved: tuple[str, ...]
    ) -> str:
        """A message to the user on the commentary channel may come ahead of the call or the final message."""
        channel = builder.marker(CHANNEL)
        message = builder.marker(MESSAGE)
        preamble = f'{channel} "commentary" {message} {builder.free_text_through(END, self.markers)}'
        final = f'{channel} "final" {message} {builder.free_text(self.markers)}'
        return (
            f"({preamble} {builder.marker(NEXT_MESSAGE)})? ({final} | {self.calls_grammar(builder, tools, parallel)})"
        )
