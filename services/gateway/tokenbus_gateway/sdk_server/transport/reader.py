"""Turns the bytes from one peer into messages. It touches no socket, and checks each header before its body."""

from dataclasses import dataclass
from enum import Enum, auto

from tokenbus_gateway.sdk_server.transport import zmtp


@dataclass(frozen=True, slots=True)
class Message:
    body: bytes


@dataclass(frozen=True, slots=True)
class Rejected:
    """A message is being discarded. The connection stays open, because closing could lose the error that says why."""

    cause: str


@dataclass(frozen=True, slots=True)
class Answer:
    """Bytes for the peer, in answer to its handshake or its heartbeat."""

    data: bytes
    ends_handshake: bool = False


class Progress(Enum):
    CONSUMED_BYTES = auto()
    NEEDS_BYTES = auto()


Event = Message | Rejected | Answer | Progress


class MessageReader:
    def __init__(self, mechanism: zmtp.Mechanism) -> None:
        self.buffer = bytearray()  # The owner appends to it.
        self._mechanism = mechanism
        self._has_greeting = False
        self._is_in_multipart = False
        self._num_bytes_to_skip = 0

    def next_event(self, max_frame_bytes: int) -> Event:
        """Consume the greeting, one frame, or a part of a rejected frame. Raises ZmtpError."""
        if not self._has_greeting:
            return self._read_greeting()
        if self._num_bytes_to_skip and self.buffer:
            num_skipped = min(self._num_bytes_to_skip, len(self.buffer))
            del self.buffer[:num_skipped]
            self._num_bytes_to_skip -= num_skipped
            return Progress.CONSUMED_BYTES

        header = zmtp.parse_header(self.buffer)
        if header is None:
            return Progress.NEEDS_BYTES
        frame_end = header.header_size + header.body_size
        num_plain_bytes = header.body_size - self._mechanism.overhead_bytes
        if num_plain_bytes > max_frame_bytes:
            cause = f"the frame has {num_plain_bytes} bytes; the limit is {max_frame_bytes}"
            if not self._mechanism.is_ready:
                raise zmtp.ZmtpError(cause)
            self._num_bytes_to_skip = frame_end
            # CURVE has this flag inside the box, which stays unopened, so there the next frame counts as a new message.
            self._is_in_multipart = header.has_more
            return Rejected(cause)
        if len(self.buffer) < frame_end:
            return Progress.NEEDS_BYTES

        with memoryview(self.buffer) as view:
            body = bytes(view[header.header_size : frame_end])
        del self.buffer[:frame_end]
        if not self._mechanism.is_ready:
            reply = self._mechanism.handshake(body)
            return Answer(reply, ends_handshake=self._mechanism.is_ready)
        return self._on_frame(self._mechanism.decode(header, body))

    def _read_greeting(self) -> Event:
        greeting = bytes(self.buffer[: zmtp.GREETING_BYTES])
        zmtp.check_greeting(greeting, self._mechanism.name)
        if len(greeting) < zmtp.GREETING_BYTES:
            return Progress.NEEDS_BYTES
        del self.buffer[: zmtp.GREETING_BYTES]
        self._has_greeting = True
        return Progress.CONSUMED_BYTES

    def _on_frame(self, frame: zmtp.Frame) -> Event:
        if frame.is_control:
            if frame.body.startswith(zmtp.PING):
                return Answer(self._mechanism.encode(zmtp.pong_body(frame.body), is_control=True))
            return Progress.CONSUMED_BYTES

        # The parts of a multipart message are dropped one by one, so they never add up.
        is_later_part = self._is_in_multipart
        self._is_in_multipart = frame.has_more
        if is_later_part:
            return Progress.CONSUMED_BYTES
        if frame.has_more:
            return Rejected("not one frame of msgpack")
        return Message(frame.body)
