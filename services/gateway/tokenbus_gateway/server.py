"""The gateway's process: the bus, HTTP and the SDK's port in one event loop, and the drain."""

import asyncio
import random
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
import uvloop

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import ServiceLoop
from tokenbus_common.errors import FatalError, RequestError
from tokenbus_common.logs import log
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.app import create_app
from tokenbus_gateway.sdk_server import SdkServer

STALL_SECONDS = 60  # a client that takes nothing of what waits for it for this long is cut off
BURST_SECONDS = 0.005  # of a backlog on the bus is read at once, so that a client gets its tokens in fewer writes
KEEP_ALIVE_SECONDS = 75  # past the idle time of common proxies, which would otherwise send into a closing connection


def run_gateway(settings: GatewaySettings, address: BusAddress, pulse: Heartbeater) -> None:
    uvloop.run(_serve(settings, address, pulse))


class _HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.drained = asyncio.Event()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once, and a drain answers 503

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, which would be most of what an idle server does."""
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.drained.wait(), 1)


async def _serve(settings: GatewaySettings, address: BusAddress, pulse: Heartbeater) -> None:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=4096)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise FatalError(f"cannot listen on {settings.host}:{settings.port} (--port): {cause}") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # each connection inherits it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    table = RequestTable(settings, random.SystemRandom(), time.monotonic())
    sdk_port, shell = SdkServer(table, settings), ServiceLoop("gateway", table, address, pulse)
    options = uvicorn.Config(
        create_app(table, settings),
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    try:
        options.load()
    except OSError as error:
        raise FatalError(f"cannot use --ssl-certfile and --ssl-keyfile: {error}") from None
    http = _HttpServer(options)
    tasks = [
        asyncio.create_task(each)
        for each in (http.serve([listener]), _follow_bus(shell, table), _drain(table, settings, http))
    ]
    pending = set(tasks)
    while tasks[0] in pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    tasks[1].cancel()
    sdk_port.close()
    shell.leave()


async def _follow_bus(shell: ServiceLoop, table: RequestTable) -> None:
    loop, woken, watched = asyncio.get_running_loop(), asyncio.Event(), list[int]()

    def watch(link: BusConnection | None) -> None:
        while watched:
            loop.remove_reader(watched.pop())
        watched.extend(each.FD for each in (link.sockets if link else ()))
        for descriptor in watched:
            loop.add_reader(descriptor, woken.set)

    shell.on_connection, table.wake = watch, woken.set
    while True:
        woken.clear()
        until = time.monotonic() + BURST_SECONDS
        while (more := shell.run_once(0)) and time.monotonic() < until:
            pass
        if more:
            await asyncio.sleep(0)
        else:  # a ZeroMQ socket signals again only once it has been found empty
            timer = loop.call_later(shell.poll_timeout(), woken.set)
            await woken.wait()
            timer.cancel()


async def _drain(table: RequestTable, settings: GatewaySettings, http: _HttpServer) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await signalled.wait()
    signalled.clear()  # from here on only SIGINT ends the wait: systemd and the supervisor both send SIGTERM
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    table.admission.draining, deadline = True, time.monotonic() + settings.graceful_termination_timeout
    if table.requests:
        log.info("draining", requests=len(table.requests), seconds=settings.graceful_termination_timeout)
    while table.requests and time.monotonic() < deadline and not signalled.is_set():
        await asyncio.sleep(0.05)
    for request in list(table.requests):
        table.fail(request, RequestError("the server shut down before the reply was complete", "draining"))
    http.should_exit = True
    http.drained.set()
