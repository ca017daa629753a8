"""The Mistral format: [TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]. Later models' [TOOL_CALLS]name[ARGS]{...}
is read too."""

from tokenbus_common.text.tool_formats.interface import SPACE, ToolFormat, json_head

_MARKER, _HEAD = rf"{SPACE}\[TOOL_CALLS\]{SPACE}", json_head("arguments")
_PLAIN_HEAD = rf"NAME(?:\[ARGS\])?{SPACE}(?=\{{)"
_CLOSE = rf'{SPACE}(?:,{SPACE}"id"{SPACE}:{SPACE}"\w{{1,32}}"{SPACE})?\}}?{SPACE}'

MISTRAL = ToolFormat(
    sign="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[ARGS]"),
    opening="[TOOL_CALLS][",
    head='{"name": "NAME", "arguments": ',
    separator="}, ",
    closing="}]",
    first=rf"{_MARKER}(?:\[{SPACE}{_HEAD}|{_PLAIN_HEAD})",
    further=rf"{_CLOSE},{SPACE}{_HEAD}|{_MARKER}{_PLAIN_HEAD}",
    end=rf"{_CLOSE}\]?",
)
