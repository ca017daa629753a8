"""One client's TCP connection, with bounded buffers in both directions."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, cast

from tokenbus_common.logs import log
from tokenbus_gateway.sdk_server.limits import ConnectionLimits, PortLimits
from tokenbus_gateway.sdk_server.transport import zmtp
from tokenbus_gateway.sdk_server.transport.reader import Answer, Message, MessageReader, Progress, Rejected
from tokenbus_gateway.sdk_server.transport.sharing import Budget, RoundRobin


class Handler(Protocol):
    def on_message(self, connection: "Connection", message: bytes) -> None: ...
    def on_rejected_message(self, connection: "Connection", cause: str) -> None: ...
    def on_close(self, connection: "Connection") -> None: ...


class Pool:
    """The budgets that one class of connections shares."""

    def __init__(self, limits: ConnectionLimits) -> None:
        self.limits = limits
        self.connections = Budget(limits.max_connections, "connections")
        self.inbound_bytes = Budget(limits.max_total_inbound_bytes, "bytes of unfinished commands")
        self.unread_bytes = Budget(limits.max_total_unread_bytes, "bytes of unread replies")

    def release(self, connection: "Connection") -> None:
        self.connections.release(connection)
        self.inbound_bytes.release(connection)
        self.unread_bytes.release(connection)


@dataclass(frozen=True)
class Port:
    """What the connections of one port share."""

    handler: Handler
    limits: PortLimits
    new_mechanism: Callable[[], zmtp.Mechanism]
    with_lease: Pool
    without_lease: Pool
    round_robin: RoundRobin = field(default_factory=RoundRobin)
    connections: set["Connection"] = field(default_factory=set)


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, port: Port) -> None:
        self._port = port
        self._pool = port.without_lease
        self._loop = asyncio.get_running_loop()
        self._mechanism = port.new_mechanism()
        self._reader = MessageReader(self._mechanism)
        self._is_closed = False
        self._has_unprocessed_data = False
        self._abort_timer: asyncio.TimerHandle | None = None

        # Replies wait here and not in the transport, which would keep an object for each small write.
        self._backlog = bytearray()
        self._is_writing_paused = False

    @property
    def has_lease(self) -> bool:
        return self._pool is self._port.with_lease

    def set_lease(self, has_lease: bool) -> None:
        """Put the connection under the limits for connections with a lease, or for those without."""
        if self._is_closed:
            return
        self._pool.release(self)
        self._pool = self._port.with_lease if has_lease else self._port.without_lease
        if has_lease:
            self._cancel_abort_timer()
        else:
            self._abort_after(self._port.limits.no_lease_seconds, "it has no lease")
        self._pool.connections.hold(self, 1)
        self._count_unread_bytes()
        self._port.round_robin.add(self._step)  # A frame that is arriving may be over the new limit.

    def send(self, message: bytes) -> None:
        self._write(self._mechanism.encode(message))

    def abort(self, cause: str) -> None:
        if self._is_closed:
            return
        # Anyone can open connections, so only the loss of one with a lease is logged by default.
        log_line = log.info if self.has_lease else log.debug
        log_line("dropped an SDK connection", cause=cause)
        self._release_resources()
        self._transport.abort()

    def close(self) -> None:
        """Close once the replies are written, or the linger time has passed."""
        if self._is_closed:
            return
        self._write_backlog()
        self._release_resources()
        self._transport.close()
        self._abort_timer = self._loop.call_later(self._port.limits.linger_seconds, self._transport.abort)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=0)
        self._port.connections.add(self)
        self._abort_after(self._port.limits.handshake_seconds, "its handshake has stalled")
        self._pool.connections.hold(self, 1)
        self._write(zmtp.greeting(self._mechanism.name))

    def connection_lost(self, error: Exception | None) -> None:
        self._release_resources()
        self._port.connections.discard(self)
        self._port.handler.on_close(self)

    def eof_received(self) -> None:
        # ZeroMQ has no half-closed connections, and the transport's own close would wait for the peer to read.
        self._release_resources()
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._has_unprocessed_data:  # The peer sends faster than its turns come.
            self._transport.pause_reading()
        self._has_unprocessed_data = True
        self._reader.buffer += data
        self._count_inbound_bytes()
        self._port.round_robin.add(self._step)

    def pause_writing(self) -> None:
        self._is_writing_paused = True
        self._count_unread_bytes()

    def resume_writing(self) -> None:
        # The transport is still inside its own write callback here, so the next write waits for the loop.
        self._loop.call_soon(self._write_backlog)

    def _step(self) -> bool:
        """Handle one event of the reader. Returns whether there may be another."""
        if self._is_closed:
            return False
        try:
            event = self._reader.next_event(self._pool.limits.max_frame_bytes)
            match event:
                case Message():
                    self._pool.inbound_bytes.release(self)  # A whole message shows that the peer has not stalled.
                    self._port.handler.on_message(self, event.body)
                case Rejected():
                    self._port.handler.on_rejected_message(self, event.cause)
                case Answer():
                    self._on_answer(event)
                case Progress.NEEDS_BYTES:
                    self._has_unprocessed_data = False
                    self._transport.resume_reading()
        except zmtp.ZmtpError as error:
            self.abort(str(error))
            return False
        except Exception:  # A bug that one client's input reaches must not end the service of the others.
            log.exception("an SDK command failed")
            self.abort("its command failed")
            return False
        self._count_inbound_bytes()
        return event is not Progress.NEEDS_BYTES

    def _on_answer(self, answer: Answer) -> None:
        self._write(answer.data)
        if answer.ends_handshake:
            self.set_lease(False)

    def _write(self, data: bytes) -> None:
        if self._is_closed or self._transport.is_closing():
            return
        max_unread_bytes = self._pool.limits.max_unread_bytes
        if not self._is_writing_paused:
            self._transport.write(data)
        elif self._num_unread_bytes() > max_unread_bytes:
            self.abort(f"it has over {max_unread_bytes} bytes of unread replies")
        else:
            self._backlog += data
            self._count_unread_bytes()

    def _write_backlog(self) -> None:
        self._is_writing_paused = False
        self._pool.unread_bytes.release(self)
        backlog = bytes(self._backlog)
        self._backlog.clear()
        self._write(backlog)

    def _num_unread_bytes(self) -> int:
        return len(self._backlog) + self._transport.get_write_buffer_size()

    def _count_unread_bytes(self) -> None:
        if self._is_writing_paused and not self._is_closed:
            self._pool.unread_bytes.hold(self, self._num_unread_bytes())

    def _count_inbound_bytes(self) -> None:
        if not self._is_closed:
            self._pool.inbound_bytes.hold(self, len(self._reader.buffer))

    def _abort_after(self, seconds: float, cause: str) -> None:
        self._cancel_abort_timer()
        if not self._is_closed:
            self._abort_timer = self._loop.call_later(seconds, self.abort, cause)

    def _cancel_abort_timer(self) -> None:
        if self._abort_timer:
            self._abort_timer.cancel()
            self._abort_timer = None

    def _release_resources(self) -> None:
        self._is_closed = True
        self._reader.buffer.clear()
        self._backlog.clear()
        self._cancel_abort_timer()
        self._pool.release(self)
