"""Gives an argument that a model wrote as plain text the JSON type that the tool's schema asks for."""

from collections.abc import Collection

from pydantic_core import from_json

from tokenbus_common.text.parsing.literals import (
    BARE_WORD,
    JSON_CONSTANTS,
    LiteralReader,
    PythonReader,
    json_string_body,
)
from tokenbus_common.text.parsing.stream import Parse, Sink, TextStream

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_CONSTANT_LENGTH = 8  # of true, false and null, with some space around them


def json_type(value: object) -> str:
    return _TYPE_NAMES[type(value)]


class TypedValue:
    """Takes a value's text in chunks, and writes it as JSON. A string streams; any other value waits for its end.

    `types` holds the JSON types that the schema allows. It is empty if the schema does not say.
    """

    def __init__(self, types: Collection[str], sink: Sink) -> None:
        self._types = set(types)
        self._sink = sink
        self._is_string_if_long = "string" in types and self._types <= {"string", "boolean", "null"}
        self._is_streaming = False
        self._held_text = ""

    def add(self, text: str) -> None:
        if self._is_streaming:
            self._sink(json_string_body(text))
            return
        self._held_text += text
        if self._is_string_if_long and len(self._held_text) > _MAX_CONSTANT_LENGTH:
            self._start_string()

    def finish(self) -> None:
        if not self._is_streaming:
            json_text = self._as_other_type()
            if json_text is not None:
                self._sink(json_text)
                return
            self._start_string()
        self._sink('"')

    def _start_string(self) -> None:
        self._is_streaming = True
        self._sink('"' + json_string_body(self._held_text))

    def _as_other_type(self) -> str | None:
        """The text as JSON, unless it is better taken for a string."""
        text = self._held_text.strip()
        json_text = JSON_CONSTANTS.get(text.lower(), text)
        if text.startswith(("[", "{")) and _type_of(text) is None:
            json_text = _python_as_json(text)
        written_type = _type_of(json_text)
        if written_type is None:
            return None
        if self._types and "string" not in self._types:
            return json_text
        if written_type == "string":
            return None  # The quotes belong to the text.
        if not self._types:
            return json_text if json_text == text else None
        is_allowed = written_type in self._types or (written_type == "integer" and "number" in self._types)
        return json_text if is_allowed else None


def copy_typed_literal(stream: TextStream, reader: LiteralReader, types: Collection[str], sink: Sink) -> Parse[bool]:
    """Copies a value that shows its own type. That type stands unless the schema forbids it, as for `seats="2"`."""
    yield from stream.skip_space()
    start = yield from stream.peek(*reader.quotes, "[", "(", "{")
    value = TypedValue(types, sink)
    if start in reader.quotes and types and "string" not in types:
        is_complete = yield from reader.copy_string(stream, value.add)
    elif start is None and types:
        word = yield from stream.read_run(BARE_WORD)
        value.add(word)
        is_complete = bool(word)
    else:
        return (yield from reader.copy_as_json(stream, sink))
    if is_complete:
        value.finish()
    return is_complete


def _type_of(json_text: str) -> str | None:
    """None if the text is not JSON."""
    try:
        return json_type(from_json(json_text, allow_inf_nan=False))
    except ValueError:
        return None


def _python_as_json(text: str) -> str:
    """Some templates write a list or an object as Python prints it. The result is not JSON if the text is no such."""
    pieces: list[str] = []

    def read(stream: TextStream) -> Parse[None]:
        yield from PythonReader().copy_as_json(stream, pieces.append)
        yield from stream.copy_until((), pieces.append)

    stream = TextStream(read)
    stream.feed(text)
    stream.close()
    return "".join(pieces)
