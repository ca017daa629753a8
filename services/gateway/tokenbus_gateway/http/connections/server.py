"""uvicorn's server, fitted to the gateway's event loop."""

import asyncio
import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.machine import raise_open_file_limit
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http.connections.acceptor import Acceptor
from tokenbus_gateway.http.connections.limits import ConnectionLimits
from tokenbus_gateway.http.connections.pool import ConnectionPool
from tokenbus_gateway.http.connections.protocol import HttpConnection

LISTEN_BACKLOG = 4096
SHUTDOWN_SECONDS = 2  # for the last responses to be written
OPEN_FILES_SHARE = 0.75  # of the limit on open files; the rest is left to the bus and the SDK's port
DEFAULT_LIMITS = ConnectionLimits()


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        settings: GatewaySettings,
        limits: ConnectionLimits = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(_load_config(app, settings, limits))
        self._stopped = asyncio.Event()
        self.max_connections = limits.max_connections or _fit_connections(settings, limits)
        pool = ConnectionPool(max_connections=self.max_connections, max_body_bytes=limits.max_buffered_body_bytes)

        def create_connection(sock: socket.socket) -> HttpConnection:
            return HttpConnection(self.config, self.server_state, sock, pool, limits)

        self._acceptor = Acceptor(listener, create_connection, pool, limits, self.config.ssl)

    async def serve_until_stopped(self) -> None:
        await self.serve(sockets=[])  # the acceptor has the listener

    def stop(self) -> None:
        self.should_exit = True
        self._stopped.set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the gateway. uvicorn would stop listening at once, whereas a drain answers with 503."""
        yield

    async def main_loop(self) -> None:
        """Wakes once a second. uvicorn's loop wakes ten times, which would be most of what an idle server does."""
        self._acceptor.start()
        try:
            while not await self.on_tick(0):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), timeout=1)
        finally:
            self._acceptor.close()


def _fit_connections(settings: GatewaySettings, limits: ConnectionLimits) -> int:
    num_wanted_connections = settings.max_concurrent_requests + limits.num_spare_connections
    max_connections = min(num_wanted_connections, int(OPEN_FILES_SHARE * raise_open_file_limit()))
    if max_connections < settings.max_concurrent_requests:
        log.warning("`ulimit -n` is too low for --max-concurrent-requests", max_http_connections=max_connections)
    return max_connections


def _load_config(app: ASGIApp, settings: GatewaySettings, limits: ConnectionLimits) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=math.ceil(limits.keep_alive_timeout),
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise FatalError(f"cannot use --ssl-certfile and --ssl-keyfile: {error}") from None
    return config
