"""A reply's text as it arrives, for parsers that are written as generators.

A parser reads with `yield from stream.accept("{")` and the like. Such a call suspends the parser while the text so far
cannot decide it. So the parser reads as if it had the whole text, and its result does not depend on the chunking.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Parse = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class TextStream:
    """Runs one parser over text that comes through `feed` and ends with `close`. No text is read twice."""

    def __init__(self, parser: Callable[["TextStream"], Parse[object]]) -> None:
        self.was_cut = False  # The text ended at a limit, and not where the model chose to end it.
        self._text = ""
        self._position = 0
        self._is_closed = False
        self._recorded: list[str] | None = None
        self._parser = parser(self)

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0
        next(self._parser, None)

    def close(self, was_cut: bool = False) -> None:
        self._is_closed = True
        self.was_cut = was_cut
        next(self._parser, None)

    @property
    def has_ended(self) -> bool:
        """Whether the stream is closed, and all of its text has been read."""
        return self._is_closed and self._position == len(self._text)

    def start_recording(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        """The text that was read since `start_recording`."""
        recorded = "".join(self._recorded or [])
        self._recorded = None
        return recorded

    def peek(self, *literals: str) -> Parse[str | None]:
        """The longest of the literals with which the unread text begins. It stays unread."""
        whole, unfinished = _patterns(literals)
        while not self._is_closed and unfinished.match(self._text, self._position):
            yield
        match = whole.match(self._text, self._position)
        return match[0] if match else None

    def accept(self, *literals: str) -> Parse[str | None]:
        """Reads and returns the longest of the literals with which the unread text begins."""
        literal = yield from self.peek(*literals)
        if literal:
            self._take(len(literal))
        return literal

    def accept_after_space(self, *literals: str) -> Parse[str | None]:
        yield from self.skip_space()
        return (yield from self.accept(*literals))

    def read_char(self) -> Parse[str]:
        """The next character, or nothing at the end."""
        while not self._is_closed and self._position == len(self._text):
            yield
        return self._take(1)

    def read_run(self, pattern: re.Pattern[str]) -> Parse[str]:
        """Reads the longest run that the pattern matches. The pattern must be a class of characters with a star."""
        pieces = []
        while True:
            match = pattern.match(self._text, self._position)
            assert match
            pieces.append(self._take(len(match[0])))
            if self._is_closed or self._position < len(self._text):
                return "".join(pieces)
            yield

    def skip_space(self) -> Parse[str]:
        return self.read_run(_SPACE)

    def copy_until(self, literals: tuple[str, ...], sink: Sink) -> Parse[str | None]:
        """Passes text to the sink up to the first of the literals, which stays unread. Returns None at the end."""
        whole, unfinished = _patterns(literals)
        max_length = max(map(len, literals), default=0)
        while True:
            match = whole.search(self._text, self._position)
            end = match.start() if match else len(self._text)
            if not self._is_closed:
                tail = unfinished.search(self._text, max(self._position, len(self._text) - max_length))
                assert tail
                if tail.start() <= end:  # More text may complete a literal that begins no later.
                    match = None
                    end = tail.start()
            if end > self._position:
                sink(self._take(end - self._position))
            if match:
                return match[0]
            if self._is_closed:
                return None
            yield

    def copy_through(self, literals: tuple[str, ...], sink: Sink) -> Parse[str | None]:
        """As `copy_until`, but the literal is read too. It does not go to the sink."""
        literal = yield from self.copy_until(literals, sink)
        if literal:
            self._take(len(literal))
        return literal

    def _take(self, num_chars: int) -> str:
        taken = self._text[self._position : self._position + num_chars]
        self._position += len(taken)
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken


@functools.lru_cache(1024)
def _patterns(literals: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A pattern for any of the literals, and one for a text that ends in the middle of one, or before its start."""
    longest_first = sorted(filter(None, literals), key=len, reverse=True)
    prefixes = {literal[:length] for literal in literals for length in range(len(literal))}
    whole = "|".join(map(re.escape, longest_first)) or "(?!)"
    unfinished = "|".join(map(re.escape, prefixes))
    return re.compile(whole), re.compile(rf"(?:{unfinished})\Z")
