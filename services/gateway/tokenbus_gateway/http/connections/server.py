"""The listening socket, and uvicorn's server fitted to the gateway's event loop."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from tokenbus_common.errors import FatalError
from tokenbus_common.settings import GatewaySettings

LISTEN_BACKLOG = 4096
SEND_TIMEOUT_SECONDS = 60  # a client that reads none of its pending output for this long is disconnected
KEEP_ALIVE_SECONDS = 75  # past the idle time of common proxies, which would otherwise send into a closing connection
SHUTDOWN_SECONDS = 2  # for the last responses to be written


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise FatalError(f"cannot listen on {host}:{port} (--port): {cause}") from None
    # Each accepted connection inherits the options of the listener.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SEND_TIMEOUT_SECONDS)
    return listener


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket, settings: GatewaySettings) -> None:
        super().__init__(_load_config(app, settings))
        self._listener = listener
        self._stopped = asyncio.Event()

    async def serve_until_stopped(self) -> None:
        await self.serve([self._listener])

    def stop(self) -> None:
        self.should_exit = True
        self._stopped.set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the gateway. uvicorn would stop listening at once, whereas a drain answers with 503."""
        yield

    async def main_loop(self) -> None:
        """Wakes once a second. uvicorn's loop wakes ten times, which would be most of what an idle server does."""
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), timeout=1)


def _load_config(app: ASGIApp, settings: GatewaySettings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        backlog=LISTEN_BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise FatalError(f"cannot use --ssl-certfile and --ssl-keyfile: {error}") from None
    return config
