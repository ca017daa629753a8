"""Reads a record, a block at a time. It may end anywhere, but what it holds must be intact."""

import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import msgpack
from pydantic import TypeAdapter

from tokenbus_scheduler.record.file_format import (
    BLOCK_FIELDS,
    END,
    FORMAT_VERSION,
    MAGIC,
    MAX_BLOCK_BYTES,
    SENT,
    UINT32,
    Entry,
    Header,
)

MAX_LIST_LENGTH = 1 << 24  # Of any list or map that is decoded.

_entries_validator: TypeAdapter[list[Entry]] = TypeAdapter(list[Entry])


class RecordError(Exception):
    """The file is no record that can be read. The message goes after the file's name."""


class Event(NamedTuple):
    kind: int  # RECEIVED, TICK or SENT
    time: float  # For SENT, that of the message or the tick which caused it.
    member: str
    payload: bytes


class RecordReader:
    """Raises RecordError, here and from `events`."""

    def __init__(self, file: BinaryIO) -> None:
        self.end_cause: str | None = None  # It stays None for a record that is cut off.
        self._file = file
        self._inflater = zlib.decompressobj()
        self._block_offset = 0
        self._next_offset = len(MAGIC) + UINT32.size
        start = file.read(self._next_offset)
        if len(start) < self._next_offset or not start.startswith(MAGIC):
            raise RecordError("is no record from --record")
        (version,) = UINT32.unpack(start[len(MAGIC) :])
        if version != FORMAT_VERSION:
            raise RecordError(f"has format version {version}, and this release reads version {FORMAT_VERSION}")
        body = self._read_block()
        if body is None:
            raise RecordError("is cut off within its header")
        try:
            self.header = Header.model_validate(unpack(body))
        except ValueError:
            raise self.damage("its header is invalid") from None

    def events(self) -> Iterator[Event]:
        now = self.header.start_time
        last_sent = b""
        while (body := self._read_block()) is not None:
            try:
                entries = _entries_validator.validate_python(unpack(body))
            except ValueError:
                raise self.damage("its entries are invalid") from None
            for kind, time, member, payload in entries:
                if not 0 <= kind <= END:
                    raise self.damage("an entry is of no known kind")
                if kind == END:
                    self.end_cause = (payload or b"").decode(errors="replace")
                    return
                if kind == SENT:
                    payload = last_sent = payload or last_sent
                if time is not None:
                    now = time
                yield Event(kind, now, member or "", payload or b"")

    def damage(self, cause: str) -> RecordError:
        """An error about the block that was read last."""
        return RecordError(f"is damaged in the block at byte {self._block_offset}: {cause}")

    def _read_block(self) -> bytes | None:
        """None if the file ends before the block does."""
        self._block_offset = self._next_offset
        fields = self._file.read(BLOCK_FIELDS.size)
        fields_checksum = self._file.read(UINT32.size)
        if len(fields_checksum) < UINT32.size:
            return None
        if fields_checksum != UINT32.pack(zlib.crc32(fields)):
            raise self.damage("its checksum is wrong")
        length, is_deflated, checksum = BLOCK_FIELDS.unpack(fields)
        if length > MAX_BLOCK_BYTES:
            raise self.damage(f"it has {length} bytes; the limit is {MAX_BLOCK_BYTES}")
        body = self._file.read(length)
        if len(body) < length:
            return None
        if zlib.crc32(body) != checksum:
            raise self.damage("its checksum is wrong")
        self._next_offset += BLOCK_FIELDS.size + UINT32.size + length
        return self._inflate(body) if is_deflated else body

    def _inflate(self, body: bytes) -> bytes:
        try:
            inflated = self._inflater.decompress(body, MAX_BLOCK_BYTES + 1)
        except zlib.error:
            raise self.damage("it cannot be inflated") from None
        if len(inflated) > MAX_BLOCK_BYTES:
            raise self.damage(f"it inflates to more than the limit of {MAX_BLOCK_BYTES} bytes")
        return inflated


def unpack(packed: bytes) -> Any:
    """Plain lists and maps, whatever version wrote them. Raises ValueError."""
    max_length = min(len(packed), MAX_LIST_LENGTH)
    try:
        return msgpack.unpackb(packed, strict_map_key=False, max_array_len=max_length, max_map_len=max_length)
    except TypeError as error:  # msgpack raises this for a key that cannot be hashed.
        raise ValueError(str(error)) from None
