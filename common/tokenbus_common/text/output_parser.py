"""Splits a reply's text into reasoning, content and tool calls while it streams."""

from dataclasses import dataclass, field

from tokenbus_common.protocol.output import ToolCallDelta
from tokenbus_common.protocol.records import ParserConfig, ReasoningMarkers
from tokenbus_common.text.parsing.calls import CallCollector
from tokenbus_common.text.parsing.stream import Parse, TextStream
from tokenbus_common.text.tool_formats import call_reader
from tokenbus_common.text.tool_formats.harmony import Harmony


@dataclass
class ParsedDelta:
    """What one chunk of text adds to the reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class _Text:
    """The reasoning or the content. Whitespace is held back, since it is dropped next to a marker."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._held_space: list[str] = []
        self._is_after_marker = False

    def write(self, text: str) -> None:
        if self._is_after_marker:
            text = text.lstrip()
            self._is_after_marker = not text
        if body := text.rstrip():
            self.release_space()
            self._pieces.append(body)
        self._held_space.append(text[len(body) :])

    def release_space(self) -> None:
        self._pieces += self._held_space
        self._held_space = []

    def meet_marker(self) -> None:
        self._held_space = []
        self._is_after_marker = True

    def take(self) -> str:
        text = "".join(self._pieces)
        self._pieces = []
        return text


class OutputParser:
    """Text that may still turn out to be a marker is held back, so the result does not depend on the chunking."""

    def __init__(self, config: ParserConfig) -> None:
        self._config = config
        self._reader = call_reader(config)
        self._calls = CallCollector(config)
        self._reasoning = _Text()
        self._content = _Text()
        self._stream = TextStream(self._read_reply)

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts whose special tokens the parser has to see."""
        reasoning = self._config.reasoning
        reasoning_markers = (reasoning.opener, reasoning.closer) if reasoning else ()
        return reasoning_markers + (self._reader.markers if self._reader else ())

    @property
    def has_whole_calls(self) -> bool:
        """Whether the reply has a call, and none whose arguments broke off at its end."""
        return self.num_calls > 0 and not self._calls.is_open

    @property
    def num_calls(self) -> int:
        return len(self._calls.names)

    @property
    def is_done(self) -> bool:
        """Whether the request allows only one call, and that call is complete."""
        return self._calls.is_full

    def add(self, text: str, is_final: bool = False, was_cut: bool = False) -> ParsedDelta:
        """Parses the next chunk. The final one releases all that was held back. `was_cut`: a limit ended it."""
        self._stream.feed(text)
        if is_final:
            self._stream.close(was_cut)
            self._reasoning.release_space()
            self._content.release_space()
        elif not self._reader:
            self._content.release_space()  # No marker can follow.
        return ParsedDelta(self._reasoning.take(), self._content.take(), self._calls.take_deltas())

    def _write_content(self, text: str) -> None:
        if not self.is_done:
            self._content.write(text)

    def _write_reasoning(self, text: str) -> None:
        if not self.is_done:
            self._reasoning.write(text)

    def _read_reply(self, stream: TextStream) -> Parse[None]:
        if isinstance(self._reader, Harmony):
            yield from self._reader.read_messages(stream, self._calls, self._write_reasoning, self._write_content)
            return
        if markers := self._config.reasoning:
            space = yield from stream.skip_space()
            if (yield from stream.accept(markers.opener)) or self._config.starts_in_reasoning:
                yield from self._read_reasoning(stream, markers)
            else:
                self._content.write(space)
        yield from self._read_content(stream)

    def _read_reasoning(self, stream: TextStream, markers: ReasoningMarkers) -> Parse[None]:
        # The reasoning is a stream of its own, so that a broken call in it cannot hide its closer.
        thought = TextStream(self._read_thought)
        self._reasoning.meet_marker()
        is_closed = yield from stream.copy_through((markers.closer,), thought.feed)
        thought.close(was_cut=bool(is_closed) or stream.was_cut)
        if is_closed:
            self._reasoning.meet_marker()
            self._content.meet_marker()

    def _read_thought(self, stream: TextStream) -> Parse[None]:
        """A call in the reasoning is a draft, unless the model ends its reply with it and never closes the block."""
        openers = self._reader.openers if self._reader else ()
        while (yield from stream.copy_until(openers, self._reasoning.write)):
            assert self._reader
            drafts = CallCollector(self._config)
            stream.start_recording()
            while (yield from stream.peek(*openers)):
                num_drafts = len(drafts.names)
                yield from self._reader.read_calls(stream, drafts)
                yield from stream.skip_space()
                if len(drafts.names) == num_drafts:
                    break
            text = stream.stop_recording()
            are_real_calls = drafts.names and not drafts.is_open and set(drafts.names) <= drafts.tools.keys()
            if are_real_calls and stream.has_ended and not stream.was_cut:
                self._reasoning.meet_marker()
                self._calls = drafts
            else:
                self._reasoning.write(text)

    def _read_content(self, stream: TextStream) -> Parse[None]:
        openers = self._reader.openers if self._reader else ()
        while (yield from stream.copy_until(openers, self._write_content)):
            assert self._reader
            num_calls = self.num_calls
            stream.start_recording()
            yield from self._reader.read_calls(stream, self._calls)
            text = stream.stop_recording()
            is_cut_header = stream.was_cut and not self._reader.is_bare
            if self.num_calls == num_calls and not is_cut_header:
                self._write_content(text)
                continue
            self._content.meet_marker()
            if stream.was_cut:  # What is left is the start of a marker.
                return
