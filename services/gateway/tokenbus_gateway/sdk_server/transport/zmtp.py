"""The bytes of ZMTP 3.1, ZeroMQ's wire protocol: https://rfc.zeromq.org/spec/37/."""

from typing import NamedTuple, Protocol

GREETING_BYTES = 64

# The body of one of ZMTP's own commands begins with the length of its name, and the name.
READY = b"\x05READY"
PING = b"\x04PING"
PONG = b"\x04PONG"

# Each property is a name and a value, both after their lengths.
ROUTER_PROPERTIES = b"\x0bSocket-Type" + b"\x00\x00\x00\x06ROUTER"

_SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
_MAJOR_VERSION = 3
_MINOR_VERSION = 1
_MECHANISM_FIELD = slice(12, 32)
_PING_TTL_BYTES = 2
_MAX_PING_CONTEXT_BYTES = 16

_FLAG_MORE = 1
_FLAG_LONG = 2  # The size takes eight bytes and not one.
_FLAG_COMMAND = 4
_MAX_SHORT_SIZE = 255


class ZmtpError(Exception):
    """The peer does not speak ZMTP as this port does."""


class FrameHeader(NamedTuple):
    header_size: int
    body_size: int
    has_more: bool  # Another part of the same message follows.
    is_control: bool  # The frame is one of ZMTP's own commands, such as a heartbeat.


class Frame(NamedTuple):
    """A frame after decryption."""

    body: bytes
    has_more: bool
    is_control: bool


class Mechanism(Protocol):
    """The server's side of one connection's security mechanism. Bad input raises ZmtpError."""

    name: bytes
    overhead_bytes: int  # what `encode` adds to a body
    is_ready: bool  # whether the handshake is complete

    def handshake(self, body: bytes) -> bytes:
        """Take the peer's next frame of the handshake, and return the frame that answers it."""

    def decode(self, header: FrameHeader, body: bytes) -> Frame: ...

    def encode(self, body: bytes, is_control: bool = False) -> bytes: ...


class NullMechanism:
    """No encryption, for a port without a key."""

    name = b"NULL"
    overhead_bytes = 0
    is_ready = False

    def handshake(self, body: bytes) -> bytes:
        if not body.startswith(READY):
            raise ZmtpError("the peer's first frame is not READY")
        self.is_ready = True
        return pack_frame(READY + ROUTER_PROPERTIES, is_control=True)

    def decode(self, header: FrameHeader, body: bytes) -> Frame:
        return Frame(body, header.has_more, header.is_control)

    def encode(self, body: bytes, is_control: bool = False) -> bytes:
        return pack_frame(body, is_control)


def greeting(mechanism_name: bytes) -> bytes:
    return (_SIGNATURE + bytes([_MAJOR_VERSION, _MINOR_VERSION]) + mechanism_name).ljust(GREETING_BYTES, b"\0")


def check_greeting(received: bytes, mechanism_name: bytes) -> None:
    """Check as much of a peer's greeting as has arrived, so that a peer with another protocol is refused at once."""
    version_offset = len(_SIGNATURE)
    if received and received[0] != _SIGNATURE[0]:
        raise ZmtpError("the peer does not speak ZeroMQ")
    if len(received) > version_offset:
        is_versioned = received[version_offset - 1] & 1
        if not is_versioned or received[version_offset] < _MAJOR_VERSION:
            raise ZmtpError("the peer speaks a ZMTP older than version 3")
    if len(received) >= _MECHANISM_FIELD.stop and received[_MECHANISM_FIELD].rstrip(b"\0") != mechanism_name:
        raise ZmtpError(f"the peer does not use the {mechanism_name.decode()} mechanism")


def parse_header(buffer: bytearray) -> FrameHeader | None:
    """Return the header at the start of the buffer, or None if the header is incomplete."""
    if not buffer:
        return None
    flags = buffer[0]
    header_size = 9 if flags & _FLAG_LONG else 2
    if len(buffer) < header_size:
        return None
    return FrameHeader(
        header_size=header_size,
        body_size=int.from_bytes(buffer[1:header_size]),
        has_more=bool(flags & _FLAG_MORE),
        is_control=bool(flags & _FLAG_COMMAND),
    )


def pack_frame(body: bytes, is_control: bool = False) -> bytes:
    flags = _FLAG_COMMAND if is_control else 0
    if len(body) <= _MAX_SHORT_SIZE:
        return bytes((flags, len(body))) + body
    return bytes((flags | _FLAG_LONG,)) + len(body).to_bytes(8) + body


def pong_body(ping_body: bytes) -> bytes:
    context = ping_body[len(PING) + _PING_TTL_BYTES :]
    return PONG + context[:_MAX_PING_CONTEXT_BYTES]
