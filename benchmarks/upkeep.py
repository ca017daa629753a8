"""What a server costs besides its work: start-up, memory, idling, and the pause after a kill.

python -m benchmarks.upkeep [MODEL [EXTRA_MODEL]]
"""

import os
import signal
import sys
import time
from itertools import pairwise

import psutil

from benchmarks.server import MODEL, Server, serving
from benchmarks.table import print_row

EXTRA_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IDLE_SECONDS = 20
SETTLING_SECONDS = 3
REQUEST = {"prompt": "Once upon a time", "max_tokens": 100, "ignore_eos": True, "stream": True}
NUM_TOKENS_BEFORE_KILL = 50


def longest_pause(server: Server, role: str, num_workers: int) -> float:
    """The longest gap, in seconds, in one stream whose member of this role is killed halfway."""
    arrival_times = []
    server.wait_for_workers(num_workers)
    with server.http_client() as http, http.stream("POST", "/v1/completions", json=REQUEST) as response:
        for _ in filter(None, response.iter_lines()):
            arrival_times.append(time.perf_counter())
            if len(arrival_times) == NUM_TOKENS_BEFORE_KILL:
                victim = next(member for member in server.members(role) if member["running"])
                os.kill(victim["pid"], signal.SIGKILL)
    return max(later - earlier for earlier, later in pairwise(arrival_times))


def cpu_seconds(processes: list[psutil.Process]) -> float:
    cpu_times = [process.cpu_times() for process in processes]
    return sum(times.user + times.system for times in cpu_times)


def print_idle_costs(server: Server) -> None:
    supervisor = psutil.Process(server.pid)
    processes = [supervisor, *supervisor.children()]
    pss_bytes = sum(process.memory_full_info().pss for process in processes)
    print_row("memory then (PSS)", f"{pss_bytes / 2**30:.2f} GiB")
    cpu_seconds_before = cpu_seconds(processes)
    time.sleep(IDLE_SECONDS)
    cpu_share = (cpu_seconds(processes) - cpu_seconds_before) / IDLE_SECONDS
    print_row("idle", f"{cpu_share:.1%} of a core")


def pss_beside_workers(first_model: str, *other_models: str) -> int:
    """The bytes of all processes of an idle server but its workers, once every model is ready."""
    with serving(first_model, " ".join(other_models)) as server:
        server.wait_for_workers(1 + len(other_models))
        time.sleep(SETTLING_SECONDS)
        supervisor = psutil.Process(server.pid)
        processes = {supervisor, *supervisor.children(recursive=True)}
        for member in server.members("worker"):
            worker = psutil.Process(member["pid"])
            processes -= {worker, *worker.children(recursive=True)}
        return sum(process.memory_full_info().pss for process in processes)


def print_extra_model_cost(model: str = MODEL, extra_model: str = EXTRA_MODEL) -> None:
    extra_bytes = pss_beside_workers(model, extra_model) - pss_beside_workers(model)
    print_row("an idle extra model, beside its worker (PSS)", f"{extra_bytes / 2**20:.0f} MiB")


def main(model: str = MODEL, extra_model: str = EXTRA_MODEL) -> None:
    start_time = time.perf_counter()
    with serving(model) as server:
        print_row("ready after", f"{time.perf_counter() - start_time:.1f} s")
        print_idle_costs(server)
        for role in ("worker", "scheduler", "detokenizer"):
            pause = longest_pause(server, role, num_workers=1)
            print_row(f"pause after killing the only {role}", f"{pause:.2f} s")
    with serving(model, "--workers 2") as server:
        pause = longest_pause(server, "worker", num_workers=2)
        print_row("pause after killing one of two workers", f"{pause:.2f} s")
    print_extra_model_cost(model, extra_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
