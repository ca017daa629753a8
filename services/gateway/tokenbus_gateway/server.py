"""The gateway's process: the buses, HTTP and the SDK's port in one event loop, and the drain at shutdown."""

import asyncio
import random
import signal
import threading
import time
from collections.abc import Iterable

import uvloop

from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import flush_connections
from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.machine import raise_open_file_limit
from tokenbus_common.plan import GatewayPlan
from tokenbus_gateway.bus_tasks import run_buses
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.http.app import create_app, create_monitoring_app
from tokenbus_gateway.http.connections.limits import ConnectionLimits
from tokenbus_gateway.http.connections.server import LISTEN_BACKLOG, HttpServer
from tokenbus_gateway.images.loader import ImageLoader
from tokenbus_gateway.listener import listen
from tokenbus_gateway.sdk_server import serve_sdk
from tokenbus_gateway.sdk_server.limits import PortLimits

DRAIN_POLL_SECONDS = 0.05
MONITORING_LIMITS = ConnectionLimits(max_connections=64, max_buffered_body_bytes=1 << 20)


def run_gateway(plan: GatewayPlan, later_plans: Iterable[GatewayPlan], heartbeater: Heartbeater) -> None:
    """Serves until SIGTERM or SIGINT, and returns once the open requests are drained. `later_plans` may block."""
    uvloop.run(_serve(plan, later_plans, heartbeater))
    flush_connections()


async def _serve(plan: GatewayPlan, later_plans: Iterable[GatewayPlan], heartbeater: Heartbeater) -> None:
    settings = plan.settings
    listener = listen(settings.host, settings.port, flag="--port", backlog=LISTEN_BACKLOG)
    table = RequestTable(plan, random.SystemRandom(), time.monotonic())
    table.load_images = ImageLoader(table).start
    http_servers = [HttpServer(create_app(table), listener, settings)]
    if settings.metrics_port:
        http_servers.append(_monitoring_server(table, settings.metrics_port))
    num_http_connections = sum(server.max_connections for server in http_servers)
    sdk_limits = PortLimits().fitted_to(raise_open_file_limit() - num_http_connections)
    loop = asyncio.get_running_loop()

    def follow_plans() -> None:
        for later_plan in later_plans:
            loop.call_soon_threadsafe(table.apply, later_plan, time.monotonic())

    threading.Thread(target=follow_plans, name="plans", daemon=True).start()
    async with serve_sdk(table, settings, sdk_limits):
        http_tasks = {asyncio.create_task(server.serve_until_stopped()) for server in http_servers}
        bus_task = asyncio.create_task(run_buses(table, heartbeater))
        drain_task = asyncio.create_task(_drain_on_signal(table, http_servers))
        pending = {*http_tasks, bus_task, drain_task}
        while http_tasks & pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()  # an exception in any task ends the process
        bus_task.cancel()
        await asyncio.wait([bus_task])


def _monitoring_server(table: RequestTable, port: int) -> HttpServer:
    """It speaks plain HTTP, since probes and scrapers call an address that no certificate names."""
    settings = table.plan.settings.model_copy(update={"ssl_certfile": None, "ssl_keyfile": None})
    listener = listen(settings.host, port, flag="--metrics-port", backlog=LISTEN_BACKLOG)
    return HttpServer(create_monitoring_app(table), listener, settings, MONITORING_LIMITS)


async def _drain_on_signal(table: RequestTable, http_servers: list[HttpServer]) -> None:
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, signalled.set)
    loop.add_signal_handler(signal.SIGINT, signalled.set)
    await signalled.wait()

    # Only SIGINT cuts the drain short, because systemd and the supervisor each send a SIGTERM.
    signalled.clear()
    loop.add_signal_handler(signal.SIGTERM, lambda: None)

    settings = table.plan.settings
    table.admission.draining = True
    deadline = time.monotonic() + settings.graceful_termination_timeout
    if table.requests:
        log.info("draining", requests=len(table.requests), seconds=settings.graceful_termination_timeout)
    while table.requests and time.monotonic() < deadline and not signalled.is_set():
        await asyncio.sleep(DRAIN_POLL_SECONDS)
    for request in list(table.requests):
        table.fail(request, RequestError("the server shut down before the reply was complete", "draining"))
    for server in http_servers:
        server.stop()
