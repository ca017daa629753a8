"""The listening socket, and uvicorn's server fitted to the gateway's event loop."""

import asyncio
import math
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http.connections.acceptor import Acceptor
from tokenbus_gateway.http.connections.limits import ConnectionLimits
from tokenbus_gateway.http.connections.pool import ConnectionPool
from tokenbus_gateway.http.connections.protocol import HttpConnection

LISTEN_BACKLOG = 4096
SHUTDOWN_SECONDS = 2  # for the last responses to be written
OPEN_FILES_SHARE = 0.75  # of the limit on open files; the rest is left to the bus and the SDK's port
DEFAULT_LIMITS = ConnectionLimits()


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    takes_ipv4_too = host == "::" and socket.has_dualstack_ipv6()  # as the SDK's port does
    try:
        return socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=takes_ipv4_too)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise FatalError(f"cannot listen on {host}:{port} (--port): {cause}") from None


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
        max_connections = _fit_to_open_files(settings.max_concurrent_requests + limits.num_spare_connections)
        if max_connections < settings.max_concurrent_requests:
            log.warning("`ulimit -n` is too low for --max-concurrent-requests", max_http_connections=max_connections)
        self.max_connections = max_connections
        pool = ConnectionPool(max_connections=max_connections, max_body_bytes=limits.max_buffered_body_bytes)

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


def _fit_to_open_files(num_connections: int) -> int:
    """Raises the soft limit on open files as far as the connections need, and returns how many of them fit."""
    num_files = math.ceil(num_connections / OPEN_FILES_SHARE)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= num_files:
        return num_connections
    if hard_limit != resource.RLIM_INFINITY:
        num_files = min(num_files, hard_limit)
    with suppress(ValueError, OSError):  # macOS allows less than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (num_files, hard_limit))
        soft_limit = num_files
    return int(soft_limit * OPEN_FILES_SHARE)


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
