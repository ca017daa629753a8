"""Offer a server ten times what it can serve, a tenth of it by readers that stall, and watch its memory.

python -m benchmarks.overload [SECONDS]
"""

import asyncio
import itertools
import random
import sys
import time
from collections import Counter

import aiohttp
import psutil

from benchmarks.server import MODEL, serving
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import run_load

LOAD = Load(32, 16, (16, 48), (16, 48))
FLAGS = "--max-concurrent-requests 64 --kv-cache-tokens 2048"  # the run that measures capacity touches all of it
STALL_SECONDS = 30


async def ask(http: aiohttp.ClientSession, job: Job, stalls: bool) -> str:
    body = {
        "prompt": job.prompt,
        "max_tokens": job.length,
        "ignore_eos": True,
        "stream": True,
        "logprobs": 20 if stalls else None,
    }
    try:
        async with http.post("/v1/completions", json=body) as response:
            if response.status != 200:
                return f"refused with {response.status}"
            await asyncio.sleep(STALL_SECONDS * stalls)
            reply = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"lost ({type(error).__name__})"
    return "answered" if b'"finish_reason":"length"' in reply else "cut short"


async def offer(url: str, server: psutil.Process, rate: float, seconds: float) -> None:
    rng, tasks, began, reported = random.Random(0), list[asyncio.Task[str]](), time.monotonic(), 0.0
    jobs = (job for _ in itertools.count() for job in LOAD.jobs(rng))
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), read_bufsize=1024) as http:
        while (elapsed := time.monotonic() - began) < seconds:
            while len(tasks) < rate * elapsed:
                tasks.append(asyncio.create_task(ask(http, next(jobs), stalls=rng.random() < 0.1)))
            if elapsed >= reported:
                sizes = {each.cmdline()[-1]: each.memory_info().rss >> 20 for each in server.children()}
                print(f"{elapsed:4.0f} s, MiB:", sizes, flush=True)
                reported += seconds / 6.01
            await asyncio.sleep(0.02)
        print(dict(Counter(await asyncio.gather(*tasks))))


def main(seconds: str = "120") -> None:
    with serving(MODEL, FLAGS) as (url, pid):
        capacity = run_load(url, LOAD, random.Random(1)).requests_per_second
        print(f"it serves {capacity:.1f} requests/s")
        asyncio.run(offer(url, psutil.Process(pid), 10 * capacity, float(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
