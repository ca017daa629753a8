"""Takes apart a raw reply of gpt-oss's that a client sends back, since its template refuses channel tags."""

import re

from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.protocol.request import ChatMessage, FunctionCall, ToolCall
from tokenbus_common.text.output_parser import OutputParser
from tokenbus_common.text.tool_formats.harmony import CHANNEL, MESSAGE

_REFUSED_HEADER = re.compile(f"{re.escape(CHANNEL)}(analysis|final){re.escape(MESSAGE)}")


def split_channels(message: ChatMessage) -> ChatMessage:
    """The message with the text of each channel in its own field: the reasoning, the content or the calls."""
    reasoning = message.reasoning_content or message.reasoning or ""
    if message.role != "assistant" or not _REFUSED_HEADER.search(reasoning + message.text):
        return message
    parsed = OutputParser(ParserConfig(tool_format="harmony")).add(message.text, is_final=True)
    arguments = {delta.index: delta.arguments for delta in parsed.calls}  # One chunk gives each call's all at once.
    calls = [
        ToolCall(id=delta.id, function=FunctionCall(name=delta.name, arguments=arguments[delta.index]))
        for delta in parsed.calls
        if delta.id and delta.name
    ]
    # A header is left where a message lacks its end, or only speaks of the tags.
    fields = {
        "content": _REFUSED_HEADER.sub("", parsed.content),
        "reasoning_content": _REFUSED_HEADER.sub("", reasoning or parsed.reasoning),
        "reasoning": None,
        "tool_calls": message.tool_calls or calls,
    }
    return message.model_copy(update=fields)
