"""The worker processes of one host: their groups, ranks, threads and rendezvous ports."""

import socket
from contextlib import ExitStack

from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common.errors import FatalError
from tokenbus_common.machine import cores
from tokenbus_common.settings import RankSettings


def worker_specs(template: ServiceSpec, *, num_groups: int, world_size: int) -> list[ServiceSpec]:
    """A copy of `template` for every rank of every group. They share the cores evenly, and each claims a free GPU."""
    num_processes = num_groups * world_size
    if num_processes == 0:
        return []
    settings = template.worker
    device_has_index = settings.device is not None and ":" in settings.device
    if num_processes > 1 and device_has_index:
        raise FatalError(f"{num_processes} worker processes cannot share {settings.device}; leave the index out")
    if settings.threads is None:
        settings = settings.model_copy(update={"threads": max(1, cores() // num_processes)})

    specs = []
    for master_port in _free_ports(num_groups):
        for rank in range(world_size):
            ranks = RankSettings(rank=rank, world_size=world_size, master_port=master_port)
            specs.append(template.model_copy(update={"worker": settings, "ranks": ranks}))
    return specs


def _free_ports(num_ports: int) -> list[int]:
    """All the listeners are open at once, so the ports differ."""
    ports = []
    with ExitStack() as listeners:
        for _ in range(num_ports):
            listener = listeners.enter_context(socket.create_server(("127.0.0.1", 0)))
            _, port = listener.getsockname()
            ports.append(port)
    return ports
