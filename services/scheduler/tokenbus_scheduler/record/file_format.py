"""A record's bytes. Every later release must read them: a change raises FORMAT_VERSION, and the reader keeps both.

    file  = MAGIC, the format's version (u32), blocks
    block = length (u32), is_deflated (u8), the body's CRC-32 (u32), the CRC-32 of those nine bytes (u32), body

Numbers are little-endian, and a body is msgpack. The first block holds the Header, and each other one a list of
entries. The deflated bodies together are one zlib stream, so that each can refer to the earlier ones.
"""

import struct
import zlib
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

from tokenbus_common import protocol
from tokenbus_common.protocol.records import Record

MAGIC = b"tokenbus record\n"
FORMAT_VERSION = 1
UINT32 = struct.Struct("<I")
BLOCK_FIELDS = struct.Struct("<I?I")
MAX_BLOCK_BYTES = 64 << 20  # Of a body, also once it is inflated.

# An entry is (kind, time, member, payload). The time is the core's clock, and a payload is a message of the bus.
Entry = tuple[int, float | None, str | None, bytes | None]
RECEIVED = 0
TICK = 1  # It has only a time.
SENT = 2  # It has no time, and no payload if that of the previous SENT repeats, as for the ranks of a group.
END = 3  # The payload says why the record ends, in UTF-8.


class Header(Record):
    """The scheduler's arguments stay encoded, so that a release which cannot decode them still reads the rest."""

    release: str
    code_digest: str
    model: str
    host: str
    pid: int
    start_time: float  # On the core's clock.
    start_unix_time: float
    welcome: bytes
    own_info: bytes


def pack_block(body: bytes, is_deflated: bool = False) -> bytes:
    fields = BLOCK_FIELDS.pack(len(body), is_deflated, zlib.crc32(body))
    return fields + UINT32.pack(zlib.crc32(fields)) + body


def release() -> str:
    return version("tokenbus")


def code_digest() -> str:
    """Of the source of the scheduler and its messages. Two builds of one release may decide differently."""
    hasher = blake2b(digest_size=6)
    for folder in (Path(__file__).parents[1], Path(protocol.__file__).parent):
        for file in sorted(folder.rglob("*.py")):
            hasher.update(file.read_bytes())
    return hasher.hexdigest()
