"""Reads JSON from a stream. Values are copied as the model wrote them."""

import re

from pydantic_core import from_json

from tokenbus_common.text.parsing.stream import Parse, Sink, TextStream

_SCALAR = re.compile(r"[\w.+-]*")
_STRUCTURE = ('"', "{", "}", "[", "]")


def read_json_string(stream: TextStream) -> Parse[str | None]:
    """The value of the string that comes next, or None if no whole string does."""
    if not (yield from stream.peek('"')):
        return None
    pieces: list[str] = []
    yield from _copy_string(stream, pieces.append)
    try:
        return str(from_json("".join(pieces)))
    except ValueError:
        return None


def copy_json_value(stream: TextStream, sink: Sink) -> Parse[bool]:
    """Copies the value that comes next, and returns whether it was complete. Only its brackets are checked."""
    if not (yield from stream.peek('"', "{", "[")):
        scalar = yield from stream.read_run(_SCALAR)
        sink(scalar)
        return bool(scalar)
    depth = 0
    while symbol := (yield from stream.copy_until(_STRUCTURE, sink)):
        if symbol != '"':
            sink((yield from stream.read_char()))
            depth += 1 if symbol in "{[" else -1
        elif not (yield from _copy_string(stream, sink)):
            return False
        if depth == 0:
            return True
    return False


def copy_json_arguments(stream: TextStream, sink: Sink) -> Parse[bool]:
    """Copies a call's arguments: an object, or a string that holds one. Returns whether they were complete."""
    match (yield from stream.peek("{", '"')):
        case "{":
            return (yield from copy_json_value(stream, sink))
        case '"':
            text = yield from read_json_string(stream)
            if text is not None:
                sink(text.strip() or "{}")
            return text is not None
    yield from stream.accept("null")
    if stream.has_ended and stream.was_cut:
        return False
    sink("{}")
    return True


def _copy_string(stream: TextStream, sink: Sink) -> Parse[bool]:
    sink((yield from stream.read_char()))
    while symbol := (yield from stream.copy_through(('"', "\\"), sink)):
        sink(symbol)
        if symbol == '"':
            return True
        sink((yield from stream.read_char()))
    return False
