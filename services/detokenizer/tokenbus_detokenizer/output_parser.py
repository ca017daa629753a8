"""Telling reasoning, answer and tool calls apart in a reply's text, as it comes."""

import functools
from dataclasses import dataclass, field
from hashlib import blake2b

import regex

from tokenbus_common.protocol.output import ToolCallDelta
from tokenbus_common.protocol.records import ParserConfig
from tokenbus_common.text.tool_formats import TOOL_FORMATS

THINK_MARKERS = "<think>", "</think>"
_THINK, _END_OF_THOUGHT = (regex.compile(rf"\s{{0,16}}{marker}") for marker in THINK_MARKERS)
_JSON_SIGNS = regex.compile(r'\\.|["{}\\]', regex.DOTALL)


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


@functools.lru_cache(256)
def _patterns(tool_format: str, tools: tuple[str, ...]) -> list[regex.Pattern[str]]:
    form, names = TOOL_FORMATS[tool_format], "(?P<name>" + "|".join(map(regex.escape, tools)) + ")"
    return [regex.compile(each.replace("NAME", names)) for each in (form.first, form.further, form.end)]


class OutputParser:
    """A state is a method that takes from the front of `_rest`, and says whether to go on with the next state.

    Text that may yet turn out to be a marker is held, so the parts do not depend on how the text was cut up.
    """

    def __init__(self, reading: ParserConfig) -> None:
        self.calls = 0
        self.done = False  # its one allowed call is complete
        self._reading, self._rest, self._last = reading, "", False
        self._state = {"off": self._answer, "possible": self._start, "begun": self._gap}[reading.reasoning]
        self._after_gap = self._reasoning
        self._depth, self._in_string = 0, False
        self._patterns = _patterns(reading.tool_format, tuple(reading.tool_names)) if reading.tool_format else None

    def add(self, text: str, last: bool = False) -> Parts:
        parts, self._rest, self._last = Parts(), self._rest + text, last
        while self._rest and not self.done and self._state(parts):
            pass
        return parts

    def _take(self, count: int) -> str:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def _start(self, parts: Parts) -> bool:
        found = _THINK.match(self._rest, partial=not self._last)
        if found and found.partial:
            return False
        self._take(found.end() if found else 0)
        self._state = self._gap if found else self._answer
        return True

    def _gap(self, parts: Parts) -> bool:
        self._rest = self._rest.lstrip()
        self._state = self._after_gap if self._rest else self._gap
        return True

    def _reasoning(self, parts: Parts) -> bool:
        found = _END_OF_THOUGHT.search(self._rest, partial=not self._last)
        parts.reasoning += self._take(found.start() if found else len(self._rest))
        if not found or found.partial:
            return False
        self._take(len(found[0]))
        self._state, self._after_gap = self._gap, self._answer
        return True

    def _answer(self, parts: Parts) -> bool:
        found = self._patterns and self._patterns[0].search(self._rest, partial=not self._last)
        parts.text += self._take(found.start() if found else len(self._rest))
        return self._begin_call(found, parts) if found else False

    def _begin_call(self, found: regex.Match[str], parts: Parts) -> bool:
        if found.partial:
            return False
        self._take(len(found[0]))
        call_id = blake2b(f"{self._reading.call_salt} {self.calls}".encode()).hexdigest()[:9]  # as Mistral's must be
        parts.calls.append(ToolCallDelta(index=self.calls, id=call_id, name=found["name"]))
        self.calls, self._state = self.calls + 1, self._arguments
        return True

    def _arguments(self, parts: Parts) -> bool:
        end = len(self._rest)
        for sign in _JSON_SIGNS.finditer(self._rest):
            if sign[0] == "\\" and not self._last:
                end = sign.start()  # what it escapes is yet to come
            elif sign[0] == '"':
                self._in_string = not self._in_string
            elif sign[0] in "{}" and not self._in_string:
                self._depth += 1 if sign[0] == "{" else -1
                if not self._depth:
                    end, self._state, self.done = sign.end(), self._between, not self._reading.parallel_calls
                    break
        if end:
            parts.calls.append(ToolCallDelta(index=self.calls - 1, arguments=self._take(end)))
        return not self._depth

    def _between(self, parts: Parts) -> bool:
        assert self._patterns
        _, further, end = self._patterns
        if found := further.match(self._rest, partial=not self._last):
            return self._begin_call(found, parts)
        if not self._last and end.fullmatch(self._rest, partial=True):
            return False
        self._take(found.end() if (found := end.match(self._rest)) else 0)
        self._state, self._after_gap = self._gap, self._answer
        return True
