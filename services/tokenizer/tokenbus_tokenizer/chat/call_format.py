"""Finds the format in which a template's model writes its tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from tokenbus_common.protocol.records import DeclaredCalls, ParserConfig
from tokenbus_common.text.output_parser import OutputParser
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_tokenizer.chat.probe import CALLS, PARAMETER_TYPES, QUESTION, TOOL, USER, Probe

DEFAULT_FORMAT = "hermes"
_CALL = CALLS[0]
_LITERAL_START = re.compile(r"(?:\\[^A-Za-z0-9]|[^\\.^$*+?{}\[\]|()])+(?![*?{])")


@dataclass(frozen=True)
class CallFormat:
    source: Literal["flag", "calls", "response_template", "instructions", "tokens", "default", "unreadable"]
    format: str | DeclaredCalls | None  # A string is a key of TOOL_FORMATS.
    is_rendered: bool  # Whether the template writes the calls of a chat's history.
    arguments_as_text: bool = False  # Whether it needs their arguments as JSON text, and not as an object.
    sample: str = ""  # of a call that no format reads


def find_call_format(probe: Probe, flag: str | None) -> CallFormat:
    """`flag` is the value of --tool-call-format."""
    renderings = {}  # by arguments_as_text
    for as_text in (False, True):
        probe.arguments_as_text = as_text
        prompt = probe.render([USER, *probe.tool_turn()], [TOOL])
        if _CALL.arguments["city"] in prompt:
            renderings[as_text] = prompt.rpartition(QUESTION)[2]
    if not renderings:
        return CallFormat("flag", flag, is_rendered=False) if flag else _without_rendered_calls(probe)

    declared = _declared_calls(probe.tokenizer)
    for as_text, text in renderings.items():
        if name := _format_that_reads(probe, text):
            return CallFormat("flag" if flag else "calls", flag or name, is_rendered=True, arguments_as_text=as_text)
        if declared and not flag and _reads_call(declared, text):
            return CallFormat("response_template", declared, is_rendered=True, arguments_as_text=as_text)
    as_text, text = next(iter(renderings.items()))
    return CallFormat(
        "flag" if flag else "unreadable", flag, is_rendered=True, arguments_as_text=as_text, sample=text[:200]
    )


def _format_that_reads(probe: Probe, text: str) -> str | None:
    """Of several, the one that also writes the call as the template has."""
    turn_start = probe.render([USER], [TOOL]).rpartition(QUESTION)[2]
    reply = text.removeprefix(turn_start).lstrip()
    num_equal_chars = {}
    for name, tool_format in TOOL_FORMATS.items():
        # A bare format would also read a call that stands between unknown markers.
        is_candidate = not tool_format.is_bare or reply.startswith(tool_format.openers)
        if is_candidate and _reads_call(name, text):
            written = tool_format.write_calls([_CALL])
            num_equal_chars[name] = len(written) if written in text else 0
    return max(num_equal_chars, key=num_equal_chars.__getitem__, default=None)


def _reads_call(tool_format: str | DeclaredCalls, text: str) -> bool:
    parser = OutputParser(ParserConfig(tool_format=tool_format, tools={_CALL.name: PARAMETER_TYPES}))
    deltas = [delta for delta in parser.add(text, is_final=True).calls if delta.index == 0]
    try:
        arguments = json.loads("".join(delta.arguments for delta in deltas))
    except ValueError:
        return False
    return deltas[0].name == _CALL.name and bool(arguments == _CALL.arguments)


def _without_rendered_calls(probe: Probe) -> CallFormat:
    prompt = probe.render([USER], [TOOL])
    hint_lengths = {name: len(each.hint) for name, each in TOOL_FORMATS.items() if each.hint and each.hint in prompt}
    if hint_lengths:
        return CallFormat("instructions", max(hint_lengths, key=hint_lengths.__getitem__), is_rendered=False)

    added_tokens = probe.tokenizer.get_added_vocab()
    num_tokens_used = {}
    for name, tool_format in TOOL_FORMATS.items():
        if tool_format.opener in added_tokens and tool_format.opener != "[":
            written = tool_format.write_calls([_CALL])
            num_tokens_used[name] = sum(token in written for token in added_tokens if token.strip())
    if num_tokens_used:
        return CallFormat("tokens", max(num_tokens_used, key=num_tokens_used.__getitem__), is_rendered=False)
    return CallFormat("default", DEFAULT_FORMAT, is_rendered=False)


def declared_markers(tokenizer: Any, field_name: str, side: Literal["open", "close"]) -> list[str]:
    """The texts with which a field of the tokenizer's `response_template` opens or closes."""
    field = (tokenizer.response_template or {}).get("fields", {}).get(field_name, {})
    if side in field:
        return [field[side]] if isinstance(field[side], str) else list(field[side])
    start = _LITERAL_START.match(field.get("open_pattern", "")) if side == "open" else None
    return [re.sub(r"\\(.)", r"\1", start[0])] if start else []


def _declared_calls(tokenizer: Any) -> DeclaredCalls | None:
    openers = declared_markers(tokenizer, "tool_calls", "open")
    if not openers:
        return None
    field_text = json.dumps(tokenizer.response_template["fields"]["tool_calls"], ensure_ascii=False).replace("\\", "")
    return DeclaredCalls(
        openers=openers,
        closers=declared_markers(tokenizer, "tool_calls", "close"),
        special_tokens=[token for token in tokenizer.get_added_vocab() if token in field_text],
        response_template=tokenizer.response_template,
    )
