"""Accepts the connections of the SDK's port, and closes them at shutdown."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from zmq.utils import z85

from tokenbus_common.bus.keys import read_key
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.listener import listen
from tokenbus_gateway.sdk_server.limits import PortLimits
from tokenbus_gateway.sdk_server.transport.connection import Connection, Handler, Pool, Port
from tokenbus_gateway.sdk_server.transport.zmtp import Mechanism, NullMechanism

LISTEN_BACKLOG = 512
CLOSE_POLL_SECONDS = 0.005


@asynccontextmanager
async def listening(settings: GatewaySettings, limits: PortLimits, handler: Handler) -> AsyncIterator[None]:
    """Accept connections for the handler. On exit they are closed, after their last replies."""
    port = Port(
        handler=handler,
        limits=limits,
        new_mechanism=_mechanism_factory(settings.sdk_key),
        with_lease=Pool(limits.with_lease),
        without_lease=Pool(limits.without_lease),
    )
    listener = listen(settings.host, settings.zmq_port, flag="--zmq-port", backlog=LISTEN_BACKLOG)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(partial(Connection, port), sock=listener, backlog=LISTEN_BACKLOG)
    try:
        yield
    finally:
        server.close()
        while port.connections:
            for connection in list(port.connections):  # One that was just accepted may join the set late.
                connection.close()
            await asyncio.sleep(CLOSE_POLL_SECONDS)


def _mechanism_factory(key_file: Path | None) -> Callable[[], Mechanism]:
    if key_file is None:
        return NullMechanism
    from tokenbus_gateway.sdk_server.transport.curve import CurveMechanism  # Only an encrypted port loads libsodium.

    _, secret_key = read_key(key_file)
    return partial(CurveMechanism, z85.decode(secret_key))
