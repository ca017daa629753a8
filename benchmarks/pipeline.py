"""What the light services carry when the worker answers at once, and what one stream's token costs them. Linux only.

python -m benchmarks.pipeline [crowd] [solo]
"""

import asyncio
import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.light_server import light_server, service_processes
from benchmarks.server import Server
from benchmarks.table import print_header, print_row
from tokenbus import AsyncClient, Client
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import run_load
from tokenbus_cli.bench.wording import Wording

CROWD = Load(requests=512, concurrency=256, prompt_tokens=(32, 128), reply_tokens=(64, 192))
SOLO = Load(requests=1, concurrency=1, prompt_tokens=(32, 32), reply_tokens=(200, 200))
SOLO_STEP_SECONDS = 0.01
NUM_ROUNDS = 3
ROLES = ("scheduler", "tokenizer", "detokenizer", "gateway")

Frontend = Callable[[Server, Load], int]  # Streams the load, and returns the number of tokens.


def stream_with_client(server: Server, load: Load) -> int:
    """Each stream has a thread."""

    def read(job: Job) -> int:
        return sum(len(piece.token_ids) for piece in client.stream(job.prompt, max_tokens=job.length))

    with Client(server.sdk_url) as client, ThreadPoolExecutor(load.concurrency) as threads:
        return sum(threads.map(read, load.jobs(random.Random())))


def stream_with_async_client(server: Server, load: Load) -> int:
    backlog = iter(load.jobs(random.Random()))

    async def read_one_by_one(client: AsyncClient) -> int:
        num_tokens = 0
        for job in backlog:
            async for piece in client.stream(job.prompt, max_tokens=job.length):
                num_tokens += len(piece.token_ids)
        return num_tokens

    async def read_all() -> int:
        async with AsyncClient(server.sdk_url) as client:
            readers = [read_one_by_one(client) for _ in range(load.concurrency or 1)]
            return sum(await asyncio.gather(*readers))

    return asyncio.run(read_all())


FRONTENDS: dict[str, Frontend] = {
    "SDK port": lambda server, load: run_load(server.sdk_url, load).tokens,
    "`Client`": stream_with_client,
    "`AsyncClient`": stream_with_async_client,
    "HTTP completions": lambda server, load: run_load(server.http_url, load).tokens,
    "HTTP chat": lambda server, load: run_load(server.http_url, load, wording=Wording("chat")).tokens,
}


class Usage(NamedTuple):
    cpu_seconds: float
    num_wakeups: int


def read_usage(process: psutil.Process) -> Usage:
    """Of all the process's threads. psutil counts CPU time in ticks of 10 ms, which is too coarse here."""
    cpu_nanoseconds = 0
    num_wakeups = 0
    for thread in process.threads():
        schedstat = Path(f"/proc/{process.pid}/task/{thread.id}/schedstat").read_text()
        cpu_nanoseconds += int(schedstat.split()[0])
        num_wakeups += psutil.Process(thread.id).num_ctx_switches().voluntary
    return Usage(cpu_nanoseconds / 1e9, num_wakeups)


def measure_round(server: Server, frontend: Frontend, load: Load) -> dict[str, float]:
    """Tokens per second as "rate", and for each token its "wake-ups" and its CPU microseconds in each process."""
    processes = service_processes(server)
    before = {role: read_usage(processes[role]) for role in ROLES}
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    num_tokens = frontend(server, load)
    seconds = time.perf_counter() - start_time
    cpu_seconds = {"client": time.process_time() - start_cpu_time}

    num_wakeups = 0
    for role in ROLES:
        after = read_usage(processes[role])
        cpu_seconds[role] = after.cpu_seconds - before[role].cpu_seconds
        num_wakeups += after.num_wakeups - before[role].num_wakeups
    cpu_seconds["services"] = sum(cpu_seconds[role] for role in ROLES)

    figures = {name: 1e6 * spent / num_tokens for name, spent in cpu_seconds.items()}
    figures["rate"] = num_tokens / seconds
    figures["wake-ups"] = num_wakeups / num_tokens
    return figures


def measure(server: Server, frontend: Frontend, load: Load) -> dict[str, float]:
    """The median of each figure of `measure_round`."""
    rounds = [measure_round(server, frontend, load) for _ in range(NUM_ROUNDS)]
    return {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}


def crowd() -> None:
    columns = (*ROLES, "client")
    print_header("way", "tokens/s", *(f"{column}, µs" for column in columns))
    with light_server() as server:
        for name, frontend in FRONTENDS.items():
            figures = measure(server, frontend, CROWD)
            costs = [f"{figures[column]:.1f}" for column in columns]
            print_row(name, f"{figures['rate']:,.0f}", *costs)


def solo() -> None:
    columns = ("scheduler", "detokenizer", "gateway", "services")
    print_header("way", *(f"{column}, µs" for column in columns), "wake-ups")
    with light_server(SOLO_STEP_SECONDS) as server:
        for name in ("SDK port", "HTTP completions"):
            figures = measure(server, FRONTENDS[name], SOLO)
            costs = [f"{figures[column]:.0f}" for column in columns]
            print_row(name, *costs, f"{figures['wake-ups']:.1f}")


PARTS = {"crowd": crowd, "solo": solo}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
