"""Drives the request table, and a service loop for each of its buses, from the event loop."""

import asyncio
import time

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import ServiceLoop
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.upstream import Upstream

# A backlog on a bus is read for this long without yielding, so that a client gets its tokens in fewer writes.
BUS_BURST_SECONDS = 0.005


async def run_buses(table: RequestTable, heartbeater: Heartbeater) -> None:
    """Runs until it is cancelled, and then leaves every bus."""
    wakeup = asyncio.Event()
    table.wake = wakeup.set
    tasks: dict[Upstream, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as task_group:
        while True:
            wakeup.clear()
            table.tick(time.monotonic())
            upstreams = table.catalog.upstreams
            for upstream in upstreams:
                if upstream not in tasks:
                    service_loop = ServiceLoop("gateway", upstream, BusAddress.parse(upstream.bus), heartbeater)
                    tasks[upstream] = task_group.create_task(_run_bus(service_loop, upstream))
            for dropped in tasks.keys() - upstreams:
                tasks.pop(dropped).cancel()
            await _wait(wakeup, table.poll_timeout())


async def _run_bus(service_loop: ServiceLoop, upstream: Upstream) -> None:
    """Runs the service loop whenever one of its sockets or the upstream has work."""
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
    upstream.wake = wakeup.set
    try:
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
                await _wait(wakeup, service_loop.poll_timeout())
    finally:
        service_loop.leave()


async def _wait(wakeup: asyncio.Event, timeout: float) -> None:
    timer = asyncio.get_running_loop().call_later(timeout, wakeup.set)
    await wakeup.wait()
    timer.cancel()
