"""Putting a streaming load on an OpenAI-compatible server, and timing it."""

import asyncio
import json
import random
import statistics
import time
from dataclasses import dataclass

import aiohttp

Job = tuple[list[int], int]  # a prompt, and the length of its reply


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    prompt_tokens: tuple[int, int]  # the least and the most
    reply_tokens: tuple[int, int]
    common_prefix: int = 0

    def jobs(self, rng: random.Random) -> list[Job]:
        """Random tokens, so that nothing is cached from an earlier run."""
        ids = range(1000, 30000)
        prefix = rng.choices(ids, k=self.common_prefix)
        sizes = [(rng.randint(*self.prompt_tokens), rng.randint(*self.reply_tokens)) for _ in range(self.requests)]
        return [(prefix + rng.choices(ids, k=prompt), reply) for prompt, reply in sizes]


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float  # of replies, over the whole run
    first_token_seconds: float  # the median


def run_jobs(url: str, jobs: list[Job], concurrency: int) -> Timing:
    """Greedy, with the end token ignored."""
    return asyncio.run(_run(url, jobs, concurrency))


async def _run(url: str, jobs: list[Job], concurrency: int) -> Timing:
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=None)) as http:
        async with http.get("/v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        backlog, waits = iter(jobs), []

        async def user() -> None:
            for job in backlog:
                waits.append(await _first_token_wait(http, model, *job))

        began = time.perf_counter()
        await asyncio.gather(*(user() for _ in range(concurrency)))
        return Timing(sum(length for _, length in jobs) / (time.perf_counter() - began), statistics.median(waits))


async def _first_token_wait(http: aiohttp.ClientSession, model: str, prompt: list[int], length: int) -> float:
    """Reads the whole reply, and makes sure of its length."""
    fields = {"max_tokens": length, "temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    body, began = {"model": model, "prompt": prompt, "stream": True, **fields}, time.perf_counter()
    async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
        stream = await response.content.readline()
        wait = time.perf_counter() - began
        stream += await response.content.read()
    last = json.loads(stream[stream.rindex(b"\ndata: {") + 7 :].partition(b"\n")[0])
    if (last.get("usage") or {}).get("completion_tokens") != length:
        raise RuntimeError(f"a reply of {length} tokens ended with {last}")
    return wait
