"""The gateway's process: the bus, HTTP and the SDK's port in one event loop, and the drain at shutdown."""

import asyncio
import random
import signal
import time

import uvloop

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import ServiceLoop
from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.machine import raise_open_file_limit
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.app import create_app
from tokenbus_gateway.http.connections.server import LISTEN_BACKLOG, HttpServer
from tokenbus_gateway.listener import listen
from tokenbus_gateway.sdk_server import serve_sdk
from tokenbus_gateway.sdk_server.limits import PortLimits

# A backlog on the bus is read for this long without yielding, so that a client gets its tokens in fewer writes.
BUS_BURST_SECONDS = 0.005
DRAIN_POLL_SECONDS = 0.05


def run_gateway(settings: GatewaySettings, address: BusAddress, heartbeater: Heartbeater) -> None:
    """Serves until SIGTERM or SIGINT, and returns once the open requests are drained."""
    uvloop.run(_serve(settings, address, heartbeater))


async def _serve(settings: GatewaySettings, address: BusAddress, heartbeater: Heartbeater) -> None:
    listener = listen(settings.host, settings.port, flag="--port", backlog=LISTEN_BACKLOG)
    table = RequestTable(settings, random.SystemRandom(), time.monotonic())
    http_server = HttpServer(create_app(table, settings), listener, settings)
    sdk_limits = PortLimits().fitted_to(raise_open_file_limit() - http_server.max_connections)

    async with serve_sdk(table, settings, sdk_limits):
        service_loop = ServiceLoop("gateway", table, address, heartbeater)
        http_task = asyncio.create_task(http_server.serve_until_stopped())
        bus_task = asyncio.create_task(_run_bus(service_loop, table))
        drain_task = asyncio.create_task(_drain_on_signal(table, settings, http_server))
        pending = {http_task, bus_task, drain_task}
        while http_task in pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()  # an exception in any task ends the process
        bus_task.cancel()
    service_loop.leave()


async def _run_bus(service_loop: ServiceLoop, table: RequestTable) -> None:
    """Drives the service loop from the event loop, whenever a bus socket or the request table has work."""
    loop = asyncio.get_running_loop()
    wakeup = asyncio.Event()
    watched_fds: list[int] = []

    def watch_sockets(connection: BusConnection | None) -> None:
        while watched_fds:
            loop.remove_reader(watched_fds.pop())
        if connection is None:
            return
        for bus_socket in connection.sockets:
            watched_fds.append(bus_socket.FD)
            loop.add_reader(bus_socket.FD, wakeup.set)

    service_loop.on_connection = watch_sockets
    table.wake = wakeup.set
    while True:
        wakeup.clear()
        burst_end = time.monotonic() + BUS_BURST_SECONDS
        may_have_more = service_loop.run_once(0)
        while may_have_more and time.monotonic() < burst_end:
            may_have_more = service_loop.run_once(0)
        if may_have_more:
            # A ZeroMQ socket signals again only after it has been found empty, so waiting here could hang.
            await asyncio.sleep(0)
        else:
            timer = loop.call_later(service_loop.poll_timeout(), wakeup.set)
            await wakeup.wait()
            timer.cancel()


async def _drain_on_signal(table: RequestTable, settings: GatewaySettings, http_server: HttpServer) -> None:
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, signalled.set)
    loop.add_signal_handler(signal.SIGINT, signalled.set)
    await signalled.wait()

    # Only SIGINT cuts the drain short, because systemd and the supervisor each send a SIGTERM.
    signalled.clear()
    loop.add_signal_handler(signal.SIGTERM, lambda: None)

    table.admission.draining = True
    deadline = time.monotonic() + settings.graceful_termination_timeout
    if table.requests:
        log.info("draining", requests=len(table.requests), seconds=settings.graceful_termination_timeout)
    while table.requests and time.monotonic() < deadline and not signalled.is_set():
        await asyncio.sleep(DRAIN_POLL_SECONDS)
    for request in list(table.requests):
        table.fail(request, RequestError("the server shut down before the reply was complete", "draining"))
    http_server.stop()
