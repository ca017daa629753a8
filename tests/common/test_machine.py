import math

import pytest

from tokenbus_common.machine import cgroup_cpu_quota, cgroup_free_memory


def write_cgroup(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("files", "num_cores", "free_bytes"),
    [
        ({"cpu.max": "250000 100000\n", "memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\n"}, 2.5, 700),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, math.inf, math.inf),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, math.inf, math.inf),
        (
            {
                "cpu.cfs_quota_us": "50000\n",
                "cpu.cfs_period_us": "100000\n",
                "memory.limit_in_bytes": "1000\n",
                "memory.stat": "total_cache 600\ntotal_rss 100\n",
            },
            0.5,
            900,
        ),
    ],
)
def test_a_parents_limits_hold_under_both_cgroup_versions(tmp_path, files, num_cores, free_bytes):
    cgroups = [write_cgroup(tmp_path / "child", {}), write_cgroup(tmp_path / "parent", files)]
    assert cgroup_cpu_quota(cgroups) == num_cores
    assert cgroup_free_memory(cgroups) == free_bytes
