"""Offer a server ten times what it can serve, a tenth of it by readers that stall, and watch its memory.

python -m benchmarks.overload [SECONDS]
"""

import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator

import aiohttp
import psutil

from benchmarks.server import MODEL, Server, serving
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import run_load

LOAD = Load(requests=32, concurrency=16, prompt_tokens=(16, 48), reply_tokens=(16, 48))
# The KV cache is small enough that the run which measures capacity touches every page.
FLAGS = "--max-concurrent-requests 64 --kv-cache-tokens 2048"
OVERLOAD_FACTOR = 10
STALL_PROBABILITY = 0.1
STALL_SECONDS = 30
NUM_MEMORY_REPORTS = 6


async def send_request(http: aiohttp.ClientSession, job: Job, stalls: bool) -> str:
    """Returns the outcome."""
    body = {
        "prompt": job.prompt,
        "max_tokens": job.length,
        "ignore_eos": True,
        "stream": True,
        "logprobs": 20 if stalls else None,  # A large reply, so that the server has to hold some of it.
    }
    try:
        async with http.post("/v1/completions", json=body) as response:
            if response.status != 200:
                return f"refused with {response.status}"
            if stalls:
                await asyncio.sleep(STALL_SECONDS)
            reply = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"lost ({type(error).__name__})"
    return "answered" if b'"finish_reason":"length"' in reply else "cut short"


def endless_jobs(rng: random.Random) -> Iterator[Job]:
    while True:
        yield from LOAD.jobs(rng)


def print_memory(server: Server, elapsed: float) -> None:
    children = psutil.Process(server.pid).children()
    mebibytes = {child.cmdline()[-1]: child.memory_info().rss >> 20 for child in children}
    print(f"{elapsed:4.0f} s, MiB:", mebibytes, flush=True)


async def overload(server: Server, requests_per_second: float, seconds: float) -> None:
    rng = random.Random(0)
    jobs = endless_jobs(rng)
    tasks: list[asyncio.Task[str]] = []
    next_report_time = 0.0
    start_time = time.monotonic()
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.http_url, connector=connector, read_bufsize=1024) as http:
        while (elapsed := time.monotonic() - start_time) < seconds:
            while len(tasks) < requests_per_second * elapsed:
                request = send_request(http, next(jobs), stalls=rng.random() < STALL_PROBABILITY)
                tasks.append(asyncio.create_task(request))
            if elapsed >= next_report_time:
                print_memory(server, elapsed)
                next_report_time += seconds / NUM_MEMORY_REPORTS
            await asyncio.sleep(0.02)
        print_memory(server, elapsed)
        outcomes = Counter(await asyncio.gather(*tasks))
    print(dict(outcomes))


def main(seconds: str = "120") -> None:
    with serving(MODEL, FLAGS) as server:
        capacity = run_load(server.http_url, LOAD, random.Random(1)).requests_per_second
        print(f"it serves {capacity:.1f} requests/s")
        asyncio.run(overload(server, OVERLOAD_FACTOR * capacity, float(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
