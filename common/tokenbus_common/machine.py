"""The cores, memory and files that this process may really use, within its affinity mask and its cgroups."""

import math
import os
import resource
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokenbus_common.errors import FatalError

CGROUP_ROOT = Path("/sys/fs/cgroup")
CPU_ROOT = Path("/sys/devices/system/cpu")
NODE_ROOT = Path("/sys/devices/system/node")


def cores() -> int:
    """The number of physical cores. Hyperthreads do not count, as one thread fills a core's vector units."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    quota = cgroup_cpu_quota(_cgroup_folders("cpu"))
    return max(1, math.floor(min(_num_physical_cores(os.sched_getaffinity(0)), quota)))


@dataclass(frozen=True)
class NumaNode:
    index: int
    cpus: frozenset[int]  # those that this process may use
    num_cores: int
    memory_bytes: int


def numa_nodes() -> list[NumaNode]:
    """The nodes on which this process may run. Only Linux reports any."""
    nodes = []
    for folder in NODE_ROOT.glob("node[0-9]*"):
        node_cpus = {int(link.name.removeprefix("cpu")) for link in folder.glob("cpu[0-9]*")}
        cpus = frozenset(node_cpus & os.sched_getaffinity(0))
        if cpus:
            meminfo = _read_fields(folder / "meminfo")
            memory_bytes = int(meminfo[meminfo.index("MemTotal:") + 1]) << 10
            nodes.append(NumaNode(int(folder.name.removeprefix("node")), cpus, _num_physical_cores(cpus), memory_bytes))
    return sorted(nodes, key=lambda node: node.index)


def run_on_numa_node(index: int) -> None:
    """Binds this thread and those that it starts. Linux then gives them that node's memory, while it has any."""
    nodes = {node.index: node for node in numa_nodes()}
    if index not in nodes:
        raise FatalError(f"--numa-node is {index}, but this process can run only on the nodes {list(nodes)}")
    os.sched_setaffinity(0, nodes[index].cpus)


def free_memory() -> int:
    """The bytes that this process can still allocate."""
    free_on_host = psutil.virtual_memory().available
    free_in_cgroup = cgroup_free_memory(_cgroup_folders("memory"))
    return int(min(free_on_host, free_in_cgroup))


def raise_open_file_limit() -> int:
    """Raise the soft limit on open files to the hard limit, and return the limit that then holds."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS allows less than its hard limit says
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit


def is_private_folder(folder: Path) -> bool:
    """Whether this is a folder, and no link to one, that belongs to this user and is closed to all others."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    others_have_access = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not others_have_access


def cgroup_cpu_quota(cgroups: list[Path]) -> float:
    """The tightest CPU limit of these cgroups, in cores, or infinity."""
    num_cores = math.inf
    for cgroup in cgroups:
        fields = _read_fields(cgroup / "cpu.max")
        if not fields:  # cgroup v1
            fields = _read_fields(cgroup / "cpu.cfs_quota_us") + _read_fields(cgroup / "cpu.cfs_period_us")
        if _is_limit(fields):
            quota, period = fields
            num_cores = min(num_cores, int(quota) / int(period))
    return num_cores


def cgroup_free_memory(cgroups: list[Path]) -> float:
    """The bytes that the tightest limit leaves, or infinity. The page cache counts as free, as the kernel drops it."""
    free_bytes = math.inf
    for cgroup in cgroups:
        fields = _read_fields(cgroup / "memory.max")
        if not fields:  # cgroup v1
            fields = _read_fields(cgroup / "memory.limit_in_bytes")
        if _is_limit(fields):
            free_bytes = min(free_bytes, int(fields[0]) - _anonymous_bytes(cgroup))
    return free_bytes


def _num_physical_cores(cpus: Iterable[int]) -> int:
    return len({_physical_core_of(cpu) for cpu in cpus})


def _physical_core_of(cpu: int) -> str:
    """A name that the hyperthreads of one core share."""
    siblings = _read_fields(CPU_ROOT / f"cpu{cpu}/topology/thread_siblings_list")
    return siblings[0] if siblings else str(cpu)


def _is_limit(fields: list[str]) -> bool:
    """A cgroup with no limit has no such file, or has "max" or -1 in it."""
    return bool(fields) and fields[0].isdigit()


def _anonymous_bytes(cgroup: Path) -> int:
    fields = _read_fields(cgroup / "memory.stat")
    stats = dict(zip(fields[::2], fields[1::2], strict=True))
    if "anon" in stats:
        return int(stats["anon"])
    return int(stats.get("total_rss", 0))  # cgroup v1


def _cgroup_folders(controller: str) -> list[Path]:
    """This process's cgroup folders and their parents, under cgroup v1 or v2."""
    folders = []
    for line in _read_fields(Path("/proc/self/cgroup")):  # a line is ID:CONTROLLERS:PATH
        _, _, controllers_and_path = line.partition(":")
        controllers, _, path = controllers_and_path.partition(":")
        is_v2 = not controllers
        if is_v2 or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            folders += [CGROUP_ROOT / controllers / ancestor for ancestor in (cgroup, *cgroup.parents)]
    return folders


def _read_fields(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
