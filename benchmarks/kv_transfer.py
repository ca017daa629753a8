"""What moving KV blocks gains, each as a ratio to computing them in the same run.

python -m benchmarks.kv_transfer [MEASURE ...]
"""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import MODEL, Server, serving
from benchmarks.table import print_header, print_row
from tokenbus_cli.bench.clients import interface
from tokenbus_cli.bench.load import LOADS, Load
from tokenbus_cli.bench.run import connect, run_load
from tokenbus_cli.bench.wording import Wording

PROMPT_TOKENS = 4000
NUM_TOKENS_BEFORE_FAULT = 20
FETCHED_BLOCKS = "tokenbus_kv_fetched_blocks_total"
DISK_BLOCKS = "tokenbus_kv_disk_blocks_total"
SMALL_CACHE = "--kv-cache-tokens 8192"
NUM_PROMPTS_TO_FILL = 3  # the small cache
STREAMS = Load(requests=4, concurrency=4, prompt_tokens=(32, 32), reply_tokens=(300, 300))
LONG_PROMPT = Load(requests=1, concurrency=1, prompt_tokens=(2000, 2000), reply_tokens=(8, 8))

rng = random.Random(0)


def random_prompt(length: int = PROMPT_TOKENS) -> list[int]:
    return rng.choices(range(1000, 30000), k=length)


def print_ratio(measure: str, figure: float, baseline: float, unit: str) -> None:
    print_row(measure, f"{figure:.3g} {unit}", f"{baseline:.3g} {unit}", f"{figure / baseline:.3f}")


def first_token_seconds(server: Server, prompt: list[int]) -> float:
    with server.http_client() as http:
        start_time = time.perf_counter()
        http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
        return time.perf_counter() - start_time


def count(server: Server, metric: str) -> float:
    with server.http_client() as http:
        families = text_string_to_metric_families(http.get("/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == metric)


def require_counted(server: Server, metric: str, earlier_count: float = 0) -> None:
    """A measure is void if the blocks did not come the way that it says."""
    if count(server, metric) == earlier_count:
        sys.exit(f"{metric} did not rise")


def agents() -> None:
    with TemporaryDirectory() as folder, serving(MODEL, f"{SMALL_CACHE} --disk-cache {folder}") as server:
        with_disk = run_load(server.http_url, LOADS["agents"], random.Random(0))
    with serving(MODEL, SMALL_CACHE) as server:
        without_disk = run_load(server.http_url, LOADS["agents"], random.Random(0))
    print_ratio("`agents` with a disk cache", with_disk.tokens_per_second, without_disk.tokens_per_second, "tokens/s")


def fill_kv_caches(server: Server, num_workers: int) -> None:
    """The first write to a page of the KV cache is a page fault, which a virtual machine may serve slowly."""
    prompts = [random_prompt() for _ in range(NUM_PROMPTS_TO_FILL * num_workers)]
    with ThreadPoolExecutor(num_workers) as threads:
        list(threads.map(partial(first_token_seconds, server), prompts))


def disk() -> None:
    first, second = random_prompt(), random_prompt()
    with TemporaryDirectory() as folder:
        flags = f"{SMALL_CACHE} --disk-cache {folder}"
        with serving(MODEL, flags) as server:
            first_token_seconds(server, random_prompt(16))
            computed_when_new = first_token_seconds(server, first)
            fill_kv_caches(server, num_workers=1)
            computed_when_used = first_token_seconds(server, second)
        drop_from_page_cache(Path(folder))
        with serving(MODEL, flags) as server:
            first_token_seconds(server, random_prompt(16))
            fetched = first_token_seconds(server, first)
            require_counted(server, DISK_BLOCKS)
            print_ratio("first token from disk, after a restart", fetched, computed_when_new, "s")
            fill_kv_caches(server, num_workers=1)
            drop_from_page_cache(Path(folder))
            num_earlier_blocks = count(server, DISK_BLOCKS)
            fetched = first_token_seconds(server, second)
            require_counted(server, DISK_BLOCKS, num_earlier_blocks)
            print_ratio("the same, once the KV cache has been filled", fetched, computed_when_used, "s")


def drop_from_page_cache(folder: Path) -> None:
    for file in folder.rglob("*.kv"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peer() -> None:
    with serving(MODEL, f"{SMALL_CACHE} --workers 2") as server:
        server.wait_for_workers(2)
        fetch_from_busy_group(server, "first token from another group, both just started")
        fill_kv_caches(server, num_workers=2)
        fetch_from_busy_group(server, "the same, once the KV caches have been filled")


def fetch_from_busy_group(server: Server, measure: str) -> None:
    """The group that has the prompt is kept busy with a longer one, so the other group takes the request."""
    prompt = random_prompt()
    computed = first_token_seconds(server, prompt)
    with ThreadPoolExecutor() as threads:
        threads.submit(first_token_seconds, server, prompt + random_prompt(1000))
        time.sleep(1)
        num_earlier_blocks = count(server, FETCHED_BLOCKS)
        fetched = first_token_seconds(server, prompt)
    require_counted(server, FETCHED_BLOCKS, num_earlier_blocks)
    print_ratio(measure, fetched, computed, "s")


def longest_pause(server: Server, prompt: list[int], role: str, signal_number: int, resets: bool = False) -> float:
    """Of a stream whose member of this role gets the signal. After a reset of the cache, it is computed again."""
    body = {"prompt": prompt, "max_tokens": 100, "ignore_eos": True, "stream": True}
    arrival_times = []
    with server.http_client() as http, http.stream("POST", "/v1/completions", json=body) as response:
        for _ in filter(None, response.iter_lines()):
            arrival_times.append(time.perf_counter())
            if len(arrival_times) == NUM_TOKENS_BEFORE_FAULT:
                if resets:
                    subprocess.run(
                        [sys.executable, "-m", "tokenbus_cli", "reset-cache"], capture_output=True, check=True
                    )
                os.kill(next(member["pid"] for member in server.members(role) if member["running"]), signal_number)
                arrival_times[-1] = time.perf_counter()
    return max(later - earlier for earlier, later in pairwise(arrival_times[NUM_TOKENS_BEFORE_FAULT - 1 :]))


def drain() -> None:
    """A worker that is killed hands nothing over."""
    with serving(MODEL, "--workers 2") as server:
        server.wait_for_workers(2)
        recomputed = longest_pause(server, random_prompt(), "worker", signal.SIGKILL)
        server.wait_for_workers(2)
        handed_over = longest_pause(server, random_prompt(), "worker", signal.SIGTERM)
        require_counted(server, FETCHED_BLOCKS)
    print_ratio("pause when the worker drains", handed_over, recomputed, "s")


def restart() -> None:
    prompt = random_prompt()
    with serving(MODEL) as server:
        kept = longest_pause(server, prompt, "scheduler", signal.SIGKILL)
        recomputed = longest_pause(server, prompt, "scheduler", signal.SIGKILL, resets=True)
    print_ratio("pause when the scheduler is killed", kept, recomputed, "s")


async def gaps_beside_long_prompts(server: Server) -> list[float]:
    async with connect(interface.Server(server.http_url), Wording()) as generator:
        streams = asyncio.create_task(generator.run(STREAMS.jobs(rng), STREAMS.concurrency))
        await asyncio.sleep(1)
        gaps: list[float] = []
        while not streams.done():
            gaps += (await generator.run(LONG_PROMPT.jobs(rng), concurrency=1)).gap_seconds
        return [*gaps, *streams.result().gap_seconds]


def phases() -> None:
    p99_gaps = []
    for flags in ("--workers 1 --prefill-workers 1", "--workers 2"):
        with serving(MODEL, flags) as server:
            server.wait_for_workers(2)
            p99_gaps.append(quantiles(uvloop.run(gaps_beside_long_prompts(server)), n=100)[-1])
    apart, mixed = p99_gaps
    print_ratio("p99 gap with prefill and decode apart", apart, mixed, "s")


MEASURES: dict[str, Callable[[], None]] = {each.__name__: each for each in (disk, peer, drain, restart, phases, agents)}


def main(*names: str) -> None:
    print_header("measure", "figure", "baseline", "ratio")
    for name in names or MEASURES:
        MEASURES[name]()


if __name__ == "__main__":
    main(*sys.argv[1:])
