"""Reads values that are written like JSON but with other quotes, as Python and Gemma write them, and gives JSON."""

import json
import re
from abc import ABC, abstractmethod

from tokenbus_common.protocol.validation import MAX_JSON_DEPTH
from tokenbus_common.text.parsing.stream import Parse, Sink, TextStream

BARE_WORD = re.compile(r"[\w.+-]*")
BARE_KEY = re.compile(r"[^:,{}\[\]<]*")
JSON_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}  # by their names in lower case
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_PYTHON_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "\n": ""}
_NUM_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_REPLACEMENT_CHARACTER = "\ufffd"


def json_string_body(text: str) -> str:
    """The text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class LiteralReader(ABC):
    """Lists, objects, numbers and constants. A subclass reads the strings."""

    quotes: tuple[str, ...]

    @abstractmethod
    def copy_string(self, stream: TextStream, sink: Sink) -> Parse[bool]:
        """Passes on the characters of the string that comes next. Returns whether its closing quote came."""

    def copy_as_json(self, stream: TextStream, sink: Sink, depth: int = 0) -> Parse[bool]:
        """Returns whether the value that comes next was complete."""
        yield from stream.skip_space()
        if (yield from stream.peek(*self.quotes)):
            return (yield from self._copy_json_string(stream, sink))
        if bracket := (yield from stream.accept(*_CLOSING_BRACKETS)):
            return depth < MAX_JSON_DEPTH and (yield from self._copy_container(stream, sink, bracket, depth + 1))
        word = yield from stream.read_run(BARE_WORD)
        if _JSON_NUMBER.fullmatch(word):
            sink(word)
        elif word:
            sink(JSON_CONSTANTS.get(word.lower()) or f'"{json_string_body(word)}"')
        return bool(word)

    def read_key(self, stream: TextStream) -> Parse[str | None]:
        """An object's key, quoted or bare, and its colon."""
        pieces: list[str] = []
        if (yield from stream.peek(*self.quotes)):
            yield from self.copy_string(stream, pieces.append)
        else:
            pieces.append((yield from stream.read_run(BARE_KEY)).strip())
        return "".join(pieces) if (yield from stream.accept_after_space(":")) else None

    def _copy_json_string(self, stream: TextStream, sink: Sink) -> Parse[bool]:
        sink('"')
        is_complete = yield from self.copy_string(stream, lambda text: sink(json_string_body(text)))
        if is_complete:
            sink('"')
        return is_complete

    def _copy_container(self, stream: TextStream, sink: Sink, bracket: str, depth: int) -> Parse[bool]:
        is_object = bracket == "{"
        sink("{" if is_object else "[")
        separator = ""
        while not (yield from stream.accept_after_space(_CLOSING_BRACKETS[bracket])):
            sink(separator)
            separator = ", "
            if is_object:
                key = yield from self.read_key(stream)
                if key is None:
                    return False
                sink(f'"{json_string_body(key)}": ')
            if not (yield from self.copy_as_json(stream, sink, depth)):
                return False
            yield from stream.accept_after_space(",")
        sink("}" if is_object else "]")
        return True


class RawQuoteReader(LiteralReader):
    """A string stands between two copies of a special token, and has no escapes."""

    def __init__(self, quote: str) -> None:
        self.quotes = (quote,)

    def copy_string(self, stream: TextStream, sink: Sink) -> Parse[bool]:
        yield from stream.accept(*self.quotes)
        return bool((yield from stream.copy_through(self.quotes, sink)))


class PythonReader(LiteralReader):
    quotes = ('"', "'", '"""', "'''")

    def copy_string(self, stream: TextStream, sink: Sink) -> Parse[bool]:
        quote = yield from stream.accept(*self.quotes)
        assert quote
        while (symbol := (yield from stream.copy_through((quote, "\\"), sink))) == "\\":
            sink((yield from _read_python_escape(stream)))
        return symbol is not None


def _read_python_escape(stream: TextStream) -> Parse[str]:
    letter = yield from stream.read_char()
    if letter not in _NUM_HEX_DIGITS:
        return _PYTHON_ESCAPES.get(letter, "\\" + letter)
    code_point = yield from _read_hex(stream, _NUM_HEX_DIGITS[letter])
    # A model that has learnt JSON writes a character beyond the basic plane as a pair of surrogates.
    if 0xD800 <= code_point < 0xDC00 and (yield from stream.accept("\\u")):
        low = yield from _read_hex(stream, 4)
        if 0xDC00 <= low < 0xE000:
            code_point = 0x10000 + ((code_point - 0xD800) << 10) + (low - 0xDC00)
    is_character = 0 <= code_point < 0xD800 or 0xE000 <= code_point <= 0x10FFFF
    return chr(code_point) if is_character else _REPLACEMENT_CHARACTER


def _read_hex(stream: TextStream, num_digits: int) -> Parse[int]:
    """The number, or -1 if it has too few digits."""
    digits = ""
    for _ in range(num_digits):
        digit = yield from stream.accept(*"0123456789abcdefABCDEF")
        if digit is None:
            return -1
        digits += digit
    return int(digits, 16)
