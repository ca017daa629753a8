"""The worker processes of one host: their groups, ranks, threads, NUMA nodes and rendezvous ports."""

import socket
from contextlib import ExitStack
from importlib.metadata import entry_points
from pathlib import Path

from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common.machine import NumaNode, cores, free_memory, numa_nodes
from tokenbus_common.settings import Phase, RankSettings, WorkerSettings

GPU_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))  # NVIDIA's, AMD's and WSL's
WEIGHT_MEMORY_FACTOR = 2  # of the stored size, as with --dtype float32
OTHER_WORKER_BYTES = 4 << 30  # for the KV cache, the activations and torch


def worker_specs(
    template: ServiceSpec, *, num_groups: int, world_size: int, num_prefill_groups: int = 0
) -> list[ServiceSpec]:
    """A copy of `template` for every rank of every group. They share the cores and the disk cache's size evenly."""
    phases: list[Phase] = ["decode" if num_prefill_groups else template.worker.phase] * num_groups
    phases += ["prefill"] * num_prefill_groups
    num_processes = len(phases) * world_size
    if num_processes == 0:
        return []
    settings = template.worker
    if settings.disk_cache:
        settings = settings.model_copy(update={"disk_cache_size": settings.disk_cache_gib / num_processes})
    placed_settings = iter(_place(settings, num_processes))

    specs = []
    for phase, master_port in zip(phases, _free_ports(len(phases)), strict=True):
        for rank in range(world_size):
            ranks = RankSettings(rank=rank, world_size=world_size, master_port=master_port)
            worker = next(placed_settings).model_copy(update={"phase": phase})
            specs.append(template.model_copy(update={"worker": worker, "ranks": ranks}))
    return specs


def default_num_groups(settings: WorkerSettings, *, world_size: int, weight_bytes: int) -> int:
    """One, or as many as give each NUMA node a process. Decode is bound by memory, and another node's is slower."""
    nodes = _nodes_to_fill(settings)
    if not nodes or len(nodes) % world_size != 0 or settings.threads is not None:
        return 1
    process_bytes = WEIGHT_MEMORY_FACTOR * weight_bytes / world_size + OTHER_WORKER_BYTES
    fits_each_node = all(process_bytes <= node.memory_bytes for node in nodes)
    fits_host = len(nodes) * process_bytes <= free_memory()
    return len(nodes) // world_size if fits_each_node and fits_host else 1


def _place(settings: WorkerSettings, num_processes: int) -> list[WorkerSettings]:
    """Each process's settings. The processes are bound to nodes only if every node gets as many."""
    nodes = _nodes_to_fill(settings)
    num_threads = cores() // num_processes
    if not nodes or num_processes % len(nodes) != 0:
        for node in numa_nodes():
            if node.index == settings.numa_node:
                num_threads = min(num_threads, node.num_cores // num_processes)
        return [settings.model_copy(update={"threads": settings.threads or max(1, num_threads)})] * num_processes

    placed = []
    processes_per_node = num_processes // len(nodes)
    for node in nodes:
        threads = settings.threads or max(1, min(num_threads, node.num_cores // processes_per_node))
        placed += [settings.model_copy(update={"threads": threads, "numa_node": node.index})] * processes_per_node
    return placed


def _nodes_to_fill(settings: WorkerSettings) -> list[NumaNode]:
    """The NUMA nodes, if there are several, the workers run on the CPU, and --numa-node does not choose one."""
    nodes = numa_nodes()
    if len(nodes) < 2 or settings.numa_node is not None:
        return []
    if settings.device is None:  # Only a worker, which has torch, can tell whether it will take such a device.
        has_gpu_driver = any(file.exists() for file in GPU_DRIVER_FILES)
        return [] if has_gpu_driver or entry_points(group="tokenbus.devices") else nodes
    return nodes if settings.device == "cpu" else []


def _free_ports(num_ports: int) -> list[int]:
    """All the listeners are open at once, so the ports differ."""
    ports = []
    with ExitStack() as listeners:
        for _ in range(num_ports):
            listener = listeners.enter_context(socket.create_server(("127.0.0.1", 0)))
            _, port = listener.getsockname()
            ports.append(port)
    return ports
