"""The Hermes format, which Qwen uses too: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

from tokenbus_common.text.tool_formats.interface import SPACE, ToolFormat, json_header_pattern

_FIRST_CALL = SPACE + "<tool_call>" + SPACE + json_header_pattern("arguments")
_CLOSING = rf"{SPACE}\}}?{SPACE}(?:</tool_call>)?"

HERMES = ToolFormat(
    template_hint="<tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n",
    header='{"name": "NAME", "arguments": ',
    separator="}\n</tool_call>\n<tool_call>\n",
    closing="}\n</tool_call>",
    first_call_pattern=_FIRST_CALL,
    next_call_pattern=_CLOSING + _FIRST_CALL,
    closing_pattern=_CLOSING,
)
