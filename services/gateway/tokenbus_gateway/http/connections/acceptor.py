"""Accepts connections. asyncio's own server reports a connection only after its TLS handshake, too late to count it."""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable

from tokenbus_gateway.http.connections.limits import ConnectionLimits
from tokenbus_gateway.http.connections.pool import ConnectionPool
from tokenbus_gateway.http.connections.protocol import HttpConnection

MAX_ACCEPTS_AT_ONCE = 64  # before the event loop gets to its other work
RETRY_SECONDS = 0.05
OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        create_connection: Callable[[socket.socket], HttpConnection],
        pool: ConnectionPool,
        limits: ConnectionLimits,
        ssl_context: ssl.SSLContext | None,
    ) -> None:
        self._listener = listener
        self._create_connection = create_connection
        self._pool = pool
        self._limits = limits
        self._ssl_context = ssl_context
        self._handshakes: dict[HttpConnection, asyncio.Task[None]] = {}
        self._retry_timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
        asyncio.get_running_loop().remove_reader(self._listener.fileno())
        self._listener.close()
        for connection in self._handshakes:
            connection.abort()

    def _accept(self) -> None:
        for _ in range(MAX_ACCEPTS_AT_ONCE):
            try:
                sock, _ = self._listener.accept()
            except OSError as error:  # most often, no connection is pending
                if error.errno in OUT_OF_RESOURCES:
                    self._pool.evict_longest_waiting()
                    self._pause()
                return
            if not self._pool.make_room():
                sock.close()
                continue
            connection = self._create_connection(sock)
            self._pool.add(connection)
            self._handshakes[connection] = asyncio.create_task(self._connect(connection, sock))

    def _pause(self) -> None:
        """The listener stays readable while accepting fails, which would keep the event loop spinning."""
        loop = asyncio.get_running_loop()
        loop.remove_reader(self._listener.fileno())
        self._retry_timer = loop.call_later(RETRY_SECONDS, self.start)

    async def _connect(self, connection: HttpConnection, sock: socket.socket) -> None:
        handshake_timeout = self._limits.handshake_timeout if self._ssl_context else None
        try:
            self._set_send_timeout(sock)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, sock, ssl=self._ssl_context, ssl_handshake_timeout=handshake_timeout
            )
        except OSError:  # the client has left, or its handshake has failed or timed out
            self._pool.remove(connection)
            sock.close()
        finally:
            del self._handshakes[connection]

    def _set_send_timeout(self, sock: socket.socket) -> None:
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * self._limits.send_timeout))
