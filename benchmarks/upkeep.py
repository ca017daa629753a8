"""What a server costs besides its work: start-up, memory, idling, and the pause after a kill.

python -m benchmarks.upkeep [MODEL]
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import httpx
import psutil

from benchmarks.server import MODEL, serving

IDLE_SECONDS = 20


def longest_pause(http: httpx.Client, role: str, expected_workers: int) -> float:
    """Of one stream, whose member of that role is killed after 50 tokens."""

    def members(wanted: Callable[[Any], bool]) -> list[int]:
        return [member["pid"] for member in http.get("/status").json()["members"] if wanted(member)]

    while len(members(lambda member: member["role"] == "worker")) < expected_workers:
        time.sleep(0.1)
    body, arrivals = {"prompt": "Once upon a time", "max_tokens": 100, "ignore_eos": True, "stream": True}, []
    with http.stream("POST", "/v1/completions", json=body) as response:
        for _ in filter(None, response.iter_lines()):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 50:
                os.kill(members(lambda member: member["role"] == role and member["running"])[0], signal.SIGKILL)
    return max(later - earlier for earlier, later in pairwise(arrivals))


def main(model: str = MODEL) -> None:
    began = time.perf_counter()
    with serving(model) as (url, pid), httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        print(f"| ready after | {time.perf_counter() - began:.1f} s |")
        family = [psutil.Process(pid), *psutil.Process(pid).children()]
        print(f"| memory then (PSS) | {sum(each.memory_full_info().pss for each in family) / 2**30:.2f} GiB |")
        before = sum(sum(each.cpu_times()[:2]) for each in family)
        time.sleep(IDLE_SECONDS)
        print(f"| idle | {(sum(sum(each.cpu_times()[:2]) for each in family) - before) / IDLE_SECONDS:.1%} of a core |")
        for role in ("worker", "scheduler", "detokenizer"):
            print(f"| pause after killing the only {role} | {longest_pause(http, role, 1):.2f} s |")
    with serving(model, "--workers 2") as (url, _), httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        print(f"| pause after killing one of two workers | {longest_pause(http, 'worker', 2):.2f} s |")


if __name__ == "__main__":
    main(*sys.argv[1:])
