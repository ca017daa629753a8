"""The cores and memory that this process really has, within its affinity mask and its cgroups."""

import math
import os
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """Physical cores: the kernels fill a core's vector units from one thread."""
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {" ".join(_words(Path(topology.format(cpu)))) or cpu for cpu in os.sched_getaffinity(0)}
    return max(1, math.floor(min(len(physical), cpu_quota(_cgroups("cpu")))))


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, memory_room(_cgroups("memory"))))


def cpu_quota(groups: list[Path]) -> float:
    quotas = [
        _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        for group in groups
    ]
    return min((int(each[0]) / int(each[1]) for each in quotas if each and each[0].isdigit()), default=math.inf)


def memory_room(groups: list[Path]) -> float:
    """What the tightest limit leaves. Cached files do not count as used, since the kernel drops them."""
    room = math.inf
    for group in groups:
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            used = dict(zip(words[::2], words[1::2], strict=True))
            room = min(room, int(limit[0]) - int(used.get("anon") or used.get("total_rss", "0")))
    return room


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup folders and their parents, under version 1 or 2."""
    folders = []
    for line in _words(Path("/proc/self/cgroup")):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [CGROUPS / controllers / part for part in (own, *own.parents)]
    return folders


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
