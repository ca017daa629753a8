"""Placing workers on the NUMA nodes of a made-up host."""

import os

import pytest

from tokenbus_cli.process import topology
from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common import machine
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import BusSettings, ProcessSettings, WorkerSettings

GIB = 1 << 30


@pytest.fixture(autouse=True)
def affinity(tmp_path, monkeypatch):
    """Two nodes of 32 GiB and 8 cores with two hyperthreads each, and a third node that has only memory."""
    for node in range(3):
        folder = tmp_path / f"node{node}"
        folder.mkdir()
        (folder / "meminfo").write_text(f"Node {node} MemTotal: {32 << 20} kB\nNode {node} MemFree: 5 kB\n")
        (folder / "cpulist").touch()
    for cpu in range(32):
        core = cpu % 16
        (tmp_path / f"node{core // 8}/cpu{cpu}").mkdir()
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(f"{core},{core + 16}\n")
    cpus = set(range(32))
    for name in ("NODE_ROOT", "CPU_ROOT", "CGROUP_ROOT"):
        monkeypatch.setattr(machine, name, tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, chosen: cpus.intersection_update(chosen), raising=False)
    monkeypatch.setattr(topology, "free_memory", lambda: 64 * GIB)
    monkeypatch.setattr(topology, "GPU_DRIVER_FILES", [tmp_path / "nvidiactl"])
    return cpus


def placements(num_groups, world_size=1, **settings):
    worker = WorkerSettings(**settings)
    template = ServiceSpec(role="worker", process=ProcessSettings(), bus=BusSettings(), worker=worker)
    specs = topology.worker_specs(template, num_groups=num_groups, world_size=world_size)
    return [(spec.worker.numa_node, spec.worker.threads) for spec in specs]


def default_num_groups(weight_gib=1, world_size=1, **settings):
    return topology.default_num_groups(WorkerSettings(**settings), world_size=world_size, weight_bytes=weight_gib * GIB)


def test_each_node_gets_a_worker_if_the_model_fits():
    assert default_num_groups() == 2
    assert default_num_groups(weight_gib=20) == 1
    assert default_num_groups(world_size=2) == 1
    assert default_num_groups(threads=16) == 1


def test_a_host_with_a_gpu_keeps_one_worker_unless_the_cpu_is_asked_for(tmp_path):
    (tmp_path / "nvidiactl").touch()
    assert default_num_groups() == 1
    assert placements(2) == [(None, 8), (None, 8)]
    assert default_num_groups(device="cpu") == 2


def test_processes_are_bound_only_if_they_fill_the_nodes_evenly():
    assert placements(2) == placements(1, world_size=2) == [(0, 8), (1, 8)]
    assert placements(2, world_size=2) == [(0, 4), (0, 4), (1, 4), (1, 4)]
    assert placements(1) == [(None, 16)]
    assert placements(3) == [(None, 5)] * 3
    assert placements(2, numa_node=1) == [(1, 4)] * 2


def test_a_worker_runs_on_its_nodes_cores(affinity):
    machine.run_on_numa_node(1)
    assert affinity == {*range(8, 16), *range(24, 32)}
    assert machine.cores() == 8
    assert default_num_groups() == 1
    with pytest.raises(FatalError, match=r"--numa-node is 2, but .* only on the nodes \[1\]"):
        machine.run_on_numa_node(2)
