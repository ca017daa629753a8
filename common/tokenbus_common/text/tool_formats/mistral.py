"""The Mistral format: [TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]

The parser also reads the form of later models: [TOOL_CALLS]name[ARGS]{...}
"""

from tokenbus_common.text.tool_formats.interface import SPACE, ToolFormat, json_header_pattern

_MARKER = rf"{SPACE}\[TOOL_CALLS\]{SPACE}"
_JSON_HEADER = json_header_pattern("arguments")
_PLAIN_HEADER = rf"NAME(?:\[ARGS\])?{SPACE}(?=\{{)"
_CALL_ID = rf',{SPACE}"id"{SPACE}:{SPACE}"\w{{1,32}}"{SPACE}'
_CALL_END = rf"{SPACE}(?:{_CALL_ID})?\}}?{SPACE}"

MISTRAL = ToolFormat(
    template_hint="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[ARGS]"),
    opening="[TOOL_CALLS][",
    header='{"name": "NAME", "arguments": ',
    separator="}, ",
    closing="}]",
    first_call_pattern=rf"{_MARKER}(?:\[{SPACE}{_JSON_HEADER}|{_PLAIN_HEADER})",
    next_call_pattern=rf"{_CALL_END},{SPACE}{_JSON_HEADER}|{_MARKER}{_PLAIN_HEADER}",
    closing_pattern=rf"{_CALL_END}\]?",
)
