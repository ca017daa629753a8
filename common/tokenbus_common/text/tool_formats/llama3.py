"""The Llama 3 format: {"name": ..., "parameters": {...}}, with or without <|python_tag|> ahead of it."""

from tokenbus_common.text.tool_formats.interface import SPACE, ToolFormat, json_head

_FIRST = rf"{SPACE}(?:<\|python_tag\|>{SPACE})?" + json_head("(?:parameters|arguments)")
_END = rf"{SPACE}\}}?"

LLAMA3 = ToolFormat(
    sign="ipython",
    markers=("<|python_tag|>",),
    opening="",
    head='{"name": "NAME", "parameters": ',
    separator="}; ",
    closing="}",
    first=_FIRST,
    further=_END + SPACE + ";?" + _FIRST,
    end=_END,
)
