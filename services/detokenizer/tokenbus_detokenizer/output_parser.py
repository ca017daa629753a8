"""Splits a reply's text into reasoning, content and tool calls while it streams."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b

import regex

from tokenbus_common.protocol.output import ToolCallDelta
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.text.tool_formats.interface import SPACE

THINK_MARKERS = ("<think>", "</think>")
CALL_ID_LENGTH = 9  # Mistral's chat templates accept no other length.

_THINK_START = regex.compile(SPACE + "<think>")
_THINK_END = regex.compile(SPACE + "</think>")
# An escape sequence, a quote, a brace, or a backslash that ends the text.
_JSON_SYNTAX = regex.compile(r'\\.|["{}\\]', regex.DOTALL)


@dataclass
class ParsedDelta:
    """What one chunk of text adds to the reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class _CallPatterns:
    first_call: regex.Pattern[str]
    next_call: regex.Pattern[str]
    closing: regex.Pattern[str]


@functools.lru_cache(256)
def _compile_call_patterns(format_name: str, tool_names: tuple[str, ...]) -> _CallPatterns:
    tool_format = TOOL_FORMATS[format_name]
    name_group = "(?P<name>" + "|".join(map(regex.escape, tool_names)) + ")"
    return _CallPatterns(
        first_call=regex.compile(tool_format.first_call_pattern.replace("NAME", name_group)),
        next_call=regex.compile(tool_format.next_call_pattern.replace("NAME", name_group)),
        closing=regex.compile(tool_format.closing_pattern),
    )


# Consumes text from the front of the buffer into the delta. Returns False if it has to wait for more text.
_State = Callable[[ParsedDelta], bool]


class OutputParser:
    """A state machine over the reply's text, whose states are the `_parse_*` methods.

    Text that may still turn out to be a marker stays in the buffer, so the result does not depend on the chunking.
    """

    def __init__(self, config: ParserConfig) -> None:
        self.num_calls = 0
        self.is_done = False  # The request allows only one call, and that call is complete.
        self._config = config
        self._buffer = ""
        self._is_final = False
        self._brace_depth = 0
        self._in_json_string = False
        self._patterns: _CallPatterns | None = None
        if config.tool_format:
            self._patterns = _compile_call_patterns(config.tool_format, tuple(config.tool_names))

        self._state: _State = self._parse_content
        self._state_after_whitespace: _State = self._parse_content
        if config.reasoning == "possible":
            self._state = self._parse_think_start
        elif config.reasoning == "begun":
            self._skip_whitespace_then(self._parse_reasoning)

    def add(self, text: str, is_final: bool = False) -> ParsedDelta:
        """Parses the next chunk. The final chunk also releases all text that was held back."""
        self._buffer += text
        self._is_final = is_final
        delta = ParsedDelta()
        while self._buffer and not self.is_done:
            if not self._state(delta):
                break
        return delta

    def _consume(self, num_chars: int) -> str:
        consumed = self._buffer[:num_chars]
        self._buffer = self._buffer[num_chars:]
        return consumed

    def _skip_whitespace_then(self, state: _State) -> None:
        self._state = self._parse_whitespace
        self._state_after_whitespace = state

    def _parse_whitespace(self, delta: ParsedDelta) -> bool:
        self._buffer = self._buffer.lstrip()
        if self._buffer:
            self._state = self._state_after_whitespace
        return True

    def _parse_think_start(self, delta: ParsedDelta) -> bool:
        match = _THINK_START.match(self._buffer, partial=not self._is_final)
        if not match:
            self._state = self._parse_content
            return True
        if match.partial:
            return False
        self._consume(match.end())
        self._skip_whitespace_then(self._parse_reasoning)
        return True

    def _parse_reasoning(self, delta: ParsedDelta) -> bool:
        match = _THINK_END.search(self._buffer, partial=not self._is_final)
        delta.reasoning += self._consume(match.start() if match else len(self._buffer))
        if not match or match.partial:
            return False
        self._consume(len(match[0]))
        self._skip_whitespace_then(self._parse_content)
        return True

    def _parse_content(self, delta: ParsedDelta) -> bool:
        match = None
        if self._patterns:
            match = self._patterns.first_call.search(self._buffer, partial=not self._is_final)
        delta.content += self._consume(match.start() if match else len(self._buffer))
        if not match or match.partial:
            return False
        self._start_call(match, delta)
        return True

    def _start_call(self, header: regex.Match[str], delta: ParsedDelta) -> None:
        self._consume(len(header[0]))
        digest = blake2b(f"{self._config.call_salt} {self.num_calls}".encode()).hexdigest()
        delta.calls.append(ToolCallDelta(index=self.num_calls, id=digest[:CALL_ID_LENGTH], name=header["name"]))
        self.num_calls += 1
        self._state = self._parse_arguments

    def _parse_arguments(self, delta: ParsedDelta) -> bool:
        arguments = self._consume(self._scan_arguments())
        if arguments:
            delta.calls.append(ToolCallDelta(index=self.num_calls - 1, arguments=arguments))
        if self._brace_depth:
            return False
        self.is_done = not self._config.parallel_calls
        self._state = self._parse_after_call
        return True

    def _scan_arguments(self) -> int:
        """Tracks the JSON's strings and braces, and returns how many characters of the buffer are arguments."""
        for match in _JSON_SYNTAX.finditer(self._buffer):
            symbol = match[0]
            if symbol == "\\" and not self._is_final:
                return match.start()  # The escaped character has not come yet.
            if symbol == '"':
                self._in_json_string = not self._in_json_string
            elif symbol == "{" and not self._in_json_string:
                self._brace_depth += 1
            elif symbol == "}" and not self._in_json_string:
                self._brace_depth -= 1
                if not self._brace_depth:
                    return match.end()
        return len(self._buffer)

    def _parse_after_call(self, delta: ParsedDelta) -> bool:
        assert self._patterns
        header = self._patterns.next_call.match(self._buffer, partial=not self._is_final)
        if header and header.partial:
            return False
        if header:
            self._start_call(header, delta)
            return True
        if not self._is_final and self._patterns.closing.fullmatch(self._buffer, partial=True):
            return False  # More of the closing may come.
        closing = self._patterns.closing.match(self._buffer)
        self._consume(closing.end() if closing else 0)
        self._skip_whitespace_then(self._parse_content)
        return True
