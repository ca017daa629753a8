"""The Llama 3 format: {"name": ..., "parameters": {...}}, with or without <|python_tag|> ahead of it."""

from tokenbus_common.text.tool_formats.interface import SPACE, ToolFormat, json_header_pattern

_FIRST_CALL = rf"{SPACE}(?:<\|python_tag\|>{SPACE})?" + json_header_pattern("(?:parameters|arguments)")
_CLOSING = rf"{SPACE}\}}?"

LLAMA3 = ToolFormat(
    template_hint="ipython",
    markers=("<|python_tag|>",),
    opening="",
    header='{"name": "NAME", "parameters": ',
    separator="}; ",
    closing="}",
    first_call_pattern=_FIRST_CALL,
    next_call_pattern=_CLOSING + SPACE + ";?" + _FIRST_CALL,
    closing_pattern=_CLOSING,
)
