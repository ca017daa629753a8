"""The Hermes format, which Qwen uses too: <tool_call>{"name": ..., "arguments": {...}}</tool_call>"""

from tokenbus_common.text.tool_formats.interface import SPACE, ToolFormat, json_head

_FIRST = SPACE + "<tool_call>" + SPACE + json_head("arguments")
_END = rf"{SPACE}\}}?{SPACE}(?:</tool_call>)?"

HERMES = ToolFormat(
    sign="<tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n",
    head='{"name": "NAME", "arguments": ',
    separator="}\n</tool_call>\n<tool_call>\n",
    closing="}\n</tool_call>",
    first=_FIRST,
    further=_END + _FIRST,
    end=_END,
)
