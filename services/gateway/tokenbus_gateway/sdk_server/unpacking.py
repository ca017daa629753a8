"""Unpacks msgpack from a client, after counting what it would build.

One byte of msgpack can become an object of 60 bytes or more, so the size of a frame bounds neither time nor memory.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack

from tokenbus_common.protocol.validation import MAX_JSON_DEPTH

MAX_OBJECTS = 1 << 19  # keys and values, apart from the integers of long lists
MAX_TOKEN_IDS = 1 << 21  # the integers of long lists
MAX_DEPTH = MAX_JSON_DEPTH + 16  # A tool's schema begins several levels down in a request.

# The first byte of a msgpack value gives its type.
_MAP_MARKERS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_ARRAY_MARKERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_EXTENSION_MARKERS = frozenset([0xC7, 0xC8, 0xC9, *range(0xD4, 0xD9)])

# A long prompt is counted in runs of integers, at the speed of the regex engine and not of a Python loop.
_INTEGER = rb"[\xcd\xd1]..|[\xce\xd2]....|[\x00-\x7f]|[\xcc\xd0].|[\xcf\xd3]........"
_RUN_LENGTH = 256
_INTEGER_RUN = re.compile(rb"(?:%b){%d}" % (_INTEGER, _RUN_LENGTH), re.DOTALL)


class UnpackError(Exception):
    """The bytes are not acceptable msgpack. The message is fit for the client."""


def unpack(packed: bytes) -> Any:
    """Unpack one value that stays within the limits, or raise UnpackError."""
    with _translate_errors():
        _ObjectCounter(packed).count_value(depth=0)
        return msgpack.unpackb(packed, strict_map_key=False)


def split_map(packed: bytes, max_entries: int) -> list[tuple[bytes, bytes]]:
    """Return the keys and values of a map, all still packed, or raise UnpackError."""
    unpacker = _new_unpacker(packed)

    def next_packed_value() -> bytes:
        start = unpacker.tell()
        unpacker.skip()
        return packed[start : unpacker.tell()]

    with _translate_errors():
        if packed[0] not in _MAP_MARKERS:
            raise UnpackError("a command must be a msgpack map")
        num_entries = unpacker.read_map_header()
        if num_entries > max_entries:
            raise UnpackError(f"the command has {num_entries} fields; the limit is {max_entries}")
        entries = [(next_packed_value(), next_packed_value()) for _ in range(num_entries)]
        if unpacker.tell() != len(packed):
            raise UnpackError("not one frame of msgpack")
        return entries


class _ObjectCounter:
    """Walks over packed values without building them."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._unpacker = _new_unpacker(packed)
        self._num_objects = 0
        self._num_token_ids = 0

    def count_value(self, depth: int) -> None:
        marker = self._packed[self._unpacker.tell()]
        if marker in _MAP_MARKERS:
            num_children = 2 * self._unpacker.read_map_header()
        elif marker in _ARRAY_MARKERS:
            num_children = self._unpacker.read_array_header()
            num_children -= self._skip_integer_runs(num_children)
        elif marker in _EXTENSION_MARKERS:
            raise UnpackError("msgpack's extension types are not supported")
        else:
            self._unpacker.skip()
            return

        if depth >= MAX_DEPTH:
            raise UnpackError(f"the request is nested deeper than the limit of {MAX_DEPTH}")
        self._num_objects += num_children
        if self._num_objects > MAX_OBJECTS:
            raise UnpackError(f"the request has more than the limit of {MAX_OBJECTS} keys and values")
        for _ in range(num_children):
            self.count_value(depth + 1)

    def _skip_integer_runs(self, num_entries: int) -> int:
        """Skip whole runs of integers at the start of an array, and return the number of entries skipped."""
        num_skipped = 0
        while num_skipped + _RUN_LENGTH <= num_entries:
            run = _INTEGER_RUN.match(self._packed, self._unpacker.tell())
            if run is None:
                break
            if self._num_token_ids + num_entries > MAX_TOKEN_IDS:
                raise UnpackError(f"the request has more than the limit of {MAX_TOKEN_IDS} token ids")
            self._unpacker.read_bytes(run.end() - run.start())
            num_skipped += _RUN_LENGTH
        self._num_token_ids += num_skipped
        return num_skipped


def _new_unpacker(packed: bytes) -> msgpack.Unpacker:
    # The sizes keep the unpacker from allocating its default buffer, which is far larger than most commands.
    buffer_size = max(len(packed), 1)
    unpacker = msgpack.Unpacker(read_size=buffer_size, max_buffer_size=buffer_size)
    unpacker.feed(packed)
    return unpacker


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (msgpack.UnpackException, ValueError, IndexError, TypeError):  # The TypeError is for an unhashable key.
        raise UnpackError("not one frame of msgpack") from None
