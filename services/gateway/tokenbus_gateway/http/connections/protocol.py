"""One HTTP connection: uvicorn's protocol, with limits on what its client sends and on how slowly."""

import asyncio
import socket
from collections import deque
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from itertools import islice
from typing import cast

from starlette.types import Scope
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from tokenbus_common.errors import RequestError
from tokenbus_gateway.http.connections.limits import ConnectionLimits
from tokenbus_gateway.http.connections.pool import ConnectionPool
from tokenbus_gateway.http.errors import error_response
from tokenbus_gateway.http.request_ids import id_headers, log_connection_refusal


class Stage(Enum):
    """What a connection waits for. In every stage but SERVING, it waits for its client and a timeout runs."""

    NEW = auto()  # the first byte
    HEADERS = auto()
    BODY = auto()
    SERVING = auto()  # the application's response to a complete request
    IDLE = auto()  # the next request
    REFUSED = auto()  # the client's close, after a refusal


class _HeadersTooLargeError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "too_large")


class HttpConnection(HttpToolsProtocol):
    """The `on_*` methods are callbacks of the parser, apart from `on_response_complete`."""

    def __init__(
        self, config: Config, state: ServerState, sock: socket.socket, pool: ConnectionPool, limits: ConnectionLimits
    ) -> None:
        super().__init__(config, state, app_state={})
        self._socket = sock
        self._pool = pool
        self._limits = limits
        self._is_closed = False

        self._input_stage = Stage.NEW  # of the parser, which may be ahead of the request that is being served
        self._unanswered: deque[RequestResponseCycle] = deque()  # the application has the first; the rest are pipelined
        self._parser_error: RequestError | None = None
        self._num_complete_requests = 0
        self._num_header_bytes = 0  # since the last complete headers or the last byte of a body
        self._num_body_bytes = 0
        self._num_body_chunks = 0

        self._current_wait: tuple[Stage, int] | None = None  # a stage, and the number of requests before it
        self._wait_deadline = 0.0
        self._wait_timer: asyncio.TimerHandle | None = None

    def abort(self) -> None:
        self._is_closed = True
        if self.transport:
            self.transport.abort()
            return
        # There is no transport until the TLS handshake is done. The event loop closes the socket when it sees the end.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def refuse(self, error: RequestError) -> None:
        """Parses no more input, and closes the connection after one last response.

        That is the response under way if there is one, and HTTP has the client repeat the requests behind it.
        Input is still read and dropped, because closing with unread input could reset the response away.
        """
        current = self._unanswered[0] if self._unanswered else None
        was_answered = current is None and self._input_stage is Stage.BODY
        self._input_stage = Stage.REFUSED
        self._unanswered.clear()
        self.pipeline.clear()
        if current and (current.response_started or not current.more_body):
            current.keep_alive = False
            self.cycle = current
            self._unanswered.append(current)
        elif not self.transport.is_closing():
            if current:
                _disconnect(current)
            if not was_answered:
                scope = cast(Scope, current.scope) if current else None
                self.transport.write(_logged_refusal(error, scope))
            if self.transport.can_write_eof():
                self.transport.write_eof()
        self.flow.resume_reading()
        self._update_state()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._is_closed:
            transport.abort()
        self._update_state()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._is_closed = True
        self._pool.remove(self)
        self._cancel_timer()
        # uvicorn tells only the last request of a pipeline, so the first would go on generating.
        for cycle in self._unanswered:
            _disconnect(cycle)

    def shutdown(self) -> None:
        if self._stage() is Stage.REFUSED:
            self.transport.close()
        else:
            super().shutdown()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._pool.set_waiting(self, True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._pool.set_waiting(self, self._stage() is not Stage.SERVING)

    def data_received(self, data: bytes) -> None:
        # The parser buffers a header of any size, so it gets no more at a time than the headers may still take.
        max_header_bytes = self._limits.max_header_bytes
        offset = 0
        while offset < len(data) and self._takes_input():
            piece = data[offset : offset + max_header_bytes - self._num_header_bytes]
            offset += len(piece)
            self._num_header_bytes += len(piece)
            super().data_received(piece)
            if self._num_header_bytes >= max_header_bytes and self._takes_input():
                self.refuse(_HeadersTooLargeError(f"the headers are larger than the limit of {max_header_bytes} bytes"))
        if self.pipeline:
            self.flow.resume_reading()  # uvicorn has paused, and so would not notice a disconnect
        self._update_state()

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls this when the parser fails, or when one of its callbacks raises."""
        self.refuse(self._parser_error or RequestError("the request is not valid HTTP"))

    def on_message_begin(self) -> None:
        if len(self._unanswered) > self._limits.max_pipelined_requests:
            raise self._stop_parser(RequestError("too many requests are pipelined", "overloaded"))
        super().on_message_begin()
        self._input_stage = Stage.HEADERS
        self._num_body_bytes = 0
        self._num_body_chunks = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        max_headers = self._limits.max_headers
        if len(self.headers) >= max_headers:
            raise self._stop_parser(_HeadersTooLargeError(f"the request has more than {max_headers} headers"))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._input_stage = Stage.BODY
        self._num_header_bytes = 0

    def on_chunk_header(self) -> None:
        self._num_body_chunks += 1
        max_chunks = self._limits.max_body_chunks
        if self._num_body_chunks > max_chunks:
            raise self._stop_parser(RequestError(f"the body has more than {max_chunks} chunks", "too_large"))

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._num_header_bytes = 0
        self._num_body_bytes += len(body)
        # The rest of a body that was answered early is dropped, and earns no more time.
        if not self.cycle.response_complete:
            earned_deadline = self._wait_deadline + len(body) / self._limits.min_body_bytes_per_second
            self._wait_deadline = min(earned_deadline, self.loop.time() + self._limits.body_timeout)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._input_stage = Stage.IDLE
        self._num_header_bytes = 0
        self._num_complete_requests += 1

    def on_response_complete(self) -> None:
        answered = self._unanswered.popleft()
        answered.body = bytearray()  # what the application left unread
        super().on_response_complete()
        self._update_state()

    def _stop_parser(self, error: RequestError) -> Exception:
        """Returns the exception for a callback to raise. The parser does not pass it on, so the error is kept here."""
        self._parser_error = error
        return ValueError(str(error))

    def _takes_input(self) -> bool:
        return self._input_stage is not Stage.REFUSED and not self._is_closed

    def _stage(self) -> Stage:
        if not self._unanswered:
            return self._input_stage
        awaits_body = self._unanswered[0].more_body and self._input_stage is Stage.BODY
        return Stage.BODY if awaits_body else Stage.SERVING

    def _update_state(self) -> None:
        """Brings the timeout and the pool up to date, after anything that may have changed the stage."""
        if self._is_closed:
            return
        stage = self._stage()
        wait = (stage, self._num_complete_requests)
        if wait != self._current_wait:
            self._current_wait = wait
            self._cancel_timer()
            self._pool.set_waiting(self, stage is not Stage.SERVING or self.flow.write_paused)
            if stage is not Stage.SERVING:
                self._wait_deadline = self.loop.time() + self._timeout(stage)
                self._start_timer()
        self._pool.set_body_bytes(self, self._num_buffered_bytes())

    def _num_buffered_bytes(self) -> int:
        """The bytes of the bodies that the application cannot parse yet: pipelined ones, and an unfinished one."""
        num_bytes = 0
        for cycle in islice(self._unanswered, 1, None):
            if not cycle.more_body:
                num_bytes += len(cycle.body)
        if self._unanswered and self._input_stage is Stage.BODY:
            num_bytes += self._num_body_bytes
        return num_bytes

    def _timeout(self, stage: Stage) -> float:
        match stage:
            case Stage.NEW | Stage.HEADERS:
                return self._limits.header_timeout
            case Stage.BODY:
                return self._limits.body_timeout
            case Stage.IDLE:
                return self._limits.keep_alive_timeout
        return self._limits.linger_timeout

    def _start_timer(self) -> None:
        self._wait_timer = self.loop.call_at(self._wait_deadline, self._on_timer)

    def _cancel_timer(self) -> None:
        if self._wait_timer:
            self._wait_timer.cancel()
            self._wait_timer = None

    def _on_timer(self) -> None:
        limits = self._limits
        stage = self._stage()
        if self.loop.time() < self._wait_deadline:  # a body has earned more time
            self._start_timer()
        elif stage is Stage.HEADERS:
            self.refuse(RequestError(f"the headers did not arrive within {limits.header_timeout:g} s", "deadline"))
        elif stage is Stage.BODY:
            rate = f"{limits.min_body_bytes_per_second} bytes a second"
            self.refuse(RequestError(f"the body has fallen {limits.body_timeout:g} s behind {rate}", "deadline"))
        else:
            self.transport.close()


def _disconnect(cycle: RequestResponseCycle) -> None:
    """The application gets `http.disconnect`, and whatever it sends is dropped."""
    cycle.disconnected = True
    cycle.waiting_for_100_continue = False
    cycle.body = bytearray()
    cycle.message_event.set()


def _logged_refusal(error: RequestError, scope: Scope | None) -> bytes:
    """Logs the refusal, and returns the bytes of its response."""
    response = error_response(error)
    status = HTTPStatus(response.status_code)
    if status == HTTPStatus.REQUEST_TIMEOUT:  # Unlike a passed deadline, a slow upload may succeed the next time.
        del response.headers["X-Should-Retry"]
    if isinstance(error, _HeadersTooLargeError):
        status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
    response.raw_headers += id_headers(log_connection_refusal(scope, error, status.value))
    lines = [f"HTTP/1.1 {status.value} {status.phrase}".encode(), b"connection: close"]
    lines += [name + b": " + value for name, value in response.raw_headers]
    return b"\r\n".join([*lines, b"", response.body])
