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

import psutil

from benchmarks.light_server import LightServer, light_server
from tokenbus import AsyncClient, Client
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import run_load
from tokenbus_cli.bench.wording import Wording

CROWD = Load(512, 256, (32, 128), (64, 192))
SOLO, SOLO_STEP_SECONDS = Load(1, 1, (32, 32), (200, 200)), 0.01
ROUNDS = 3
ROLES = "scheduler", "tokenizer", "detokenizer", "gateway"

Way = Callable[[LightServer, Load], int]  # runs the load, streamed, and counts the tokens


def by_client(server: LightServer, load: Load) -> int:
    """A thread for each stream."""

    def read(job: Job) -> int:
        return sum(len(piece.token_ids) for piece in client.stream(job.prompt, max_tokens=job.length))

    with Client(server.sdk) as client, ThreadPoolExecutor(load.concurrency) as threads:
        return sum(threads.map(read, load.jobs(random.Random())))


def by_async_client(server: LightServer, load: Load) -> int:
    backlog = iter(load.jobs(random.Random()))

    async def user(client: AsyncClient) -> int:
        streams = (client.stream(job.prompt, max_tokens=job.length) for job in backlog)
        return sum([len(piece.token_ids) for stream in streams async for piece in stream])

    async def users() -> int:
        async with AsyncClient(server.sdk) as client:
            return sum(await asyncio.gather(*(user(client) for _ in range(load.concurrency or 1))))

    return asyncio.run(users())


WAYS: dict[str, Way] = {
    "SDK port": lambda server, load: run_load(server.sdk, load).tokens,
    "`Client`": by_client,
    "`AsyncClient`": by_async_client,
    "HTTP completions": lambda server, load: run_load(server.http, load).tokens,
    "HTTP chat": lambda server, load: run_load(server.http, load, wording=Wording("chat")).tokens,
}


def spent(process: psutil.Process) -> tuple[float, int]:
    """CPU seconds and wake-ups of all its threads. psutil counts the first in ticks of 10 ms, too coarse here."""
    threads = [thread.id for thread in process.threads()]
    nanoseconds = sum(
        int(Path(f"/proc/{process.pid}/task/{each}/schedstat").read_text().split()[0]) for each in threads
    )
    return nanoseconds / 1e9, sum(psutil.Process(each).num_ctx_switches().voluntary for each in threads)


def measure(server: LightServer, way: Way, load: Load) -> dict[str, float]:
    """The medians of the rate, and of each token's microseconds and wake-ups."""
    rounds = []
    for _ in range(ROUNDS):
        before = {role: spent(server.processes[role]) for role in ROLES}
        began, own = time.perf_counter(), time.process_time()
        tokens = way(server, load)
        figures = {"rate": tokens / (time.perf_counter() - began), "client": (time.process_time() - own) / tokens * 1e6}
        after = {role: spent(server.processes[role]) for role in ROLES}
        figures |= {role: (after[role][0] - before[role][0]) / tokens * 1e6 for role in ROLES}
        figures["services"] = sum(figures[role] for role in ROLES)
        figures["wake-ups"] = sum(after[role][1] - before[role][1] for role in ROLES) / tokens
        rounds.append(figures)
    return {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}


def crowd() -> None:
    print(f"| way | tokens/s | {', µs | '.join(ROLES)}, µs | client, µs |\n{'|---' * 7}|")
    with light_server() as server:
        for name, way in WAYS.items():
            figures = measure(server, way, CROWD)
            costs = " | ".join(f"{figures[role]:.1f}" for role in (*ROLES, "client"))
            print(f"| {name} | {figures['rate']:,.0f} | {costs} |", flush=True)


def solo() -> None:
    columns = "scheduler", "detokenizer", "gateway", "services"
    print(f"| way | {', µs | '.join(columns)}, µs | wake-ups |\n{'|---' * 6}|")
    with light_server(SOLO_STEP_SECONDS) as server:
        for name in ("SDK port", "HTTP completions"):
            figures = measure(server, WAYS[name], SOLO)
            costs = " | ".join(f"{figures[column]:.0f}" for column in columns)
            print(f"| {name} | {costs} | {figures['wake-ups']:.1f} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("crowd", "solo"):
        {"crowd": crowd, "solo": solo}[part]()
