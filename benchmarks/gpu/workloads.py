"""The requests that are timed, and the figure that each kind gives."""

import random
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

import uvloop

from benchmarks.gpu.results import Unit
from tokenbus_cli.bench.clients.interface import Server
from tokenbus_cli.bench.load import Job, Load, Span
from tokenbus_cli.bench.run import Run, connect
from tokenbus_cli.bench.wording import Wording
from tokenbus_common.errors import FatalError

NUM_WARMUP_REQUESTS = 32
NUM_WARMUP_REPLY_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    name: str
    loads: tuple[Load, ...]  # All their requests are sent at once.
    metric: Literal["throughput", "time to first token", "inter-token latency"]
    num_rounds: int

    @property
    def unit(self) -> Unit:
        return "tokens/s" if self.metric == "throughput" else "ms"

    def measure(self, url: str) -> list[float]:
        """A sample for each round, after a short warm-up. Every server gets the same requests."""
        rng = random.Random(self.name)
        warmup_jobs = self._jobs(rng)[:NUM_WARMUP_REQUESTS]
        _send(url, [job._replace(length=min(job.length, NUM_WARMUP_REPLY_TOKENS)) for job in warmup_jobs])
        return [self._sample(_send(url, self._jobs(rng))) for _ in range(self.num_rounds)]

    def tiny(self) -> "Workload":
        """For a rehearsal."""
        loads = tuple(
            replace(_load(min(load.requests, 2), (10, 20), (min(load.reply_tokens[0], 3), 3)), token_ids=(0, 255))
            for load in self.loads
        )
        return replace(self, loads=loads, num_rounds=1)

    def _jobs(self, rng: random.Random) -> list[Job]:
        return [job for load in self.loads for job in load.jobs(rng)]

    def _sample(self, run: Run) -> float:
        match self.metric:
            case "throughput":
                return run.tokens_per_second
            case "time to first token":
                return 1000 * median(run.first_token_seconds)
            case "inter-token latency":
                return 1000 * median(run.gap_seconds)


def _send(url: str, jobs: list[Job]) -> Run:
    async def send_all() -> Run:
        async with connect(Server(url), Wording()) as generator:
            return await generator.run(jobs, concurrency=len(jobs))

    run = uvloop.run(send_all())
    if run.problems:
        raise FatalError(str(dict(run.problems)))
    return run


def _load(num_requests: int, prompt_tokens: Span, reply_tokens: Span) -> Load:
    return Load(num_requests, concurrency=num_requests, prompt_tokens=prompt_tokens, reply_tokens=reply_tokens)


ONE_STREAM = Workload("one-stream", (_load(1, (32, 32), (256, 256)),), "throughput", num_rounds=3)
PREFILL = Workload("prefill-4096", (_load(1, (4096, 4096), (1, 1)),), "time to first token", num_rounds=5)
CROWD = Workload("256-requests", (_load(256, (100, 1024), (100, 1024)),), "throughput", num_rounds=1)
SHORT_CONTEXTS = Workload("short-contexts", (_load(64, (128, 128), (128, 128)),), "inter-token latency", num_rounds=1)
ONE_LONG_CONTEXT = Workload(
    "one-long-context",
    (_load(1, (32000, 32000), (128, 128)), _load(63, (128, 128), (128, 128))),
    "inter-token latency",
    num_rounds=1,
)
