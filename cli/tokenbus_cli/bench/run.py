"""One run: a load's jobs against one server, timed."""

import asyncio
import random
import time
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from operator import sub

import uvloop

from tokenbus_cli.bench.clients.interface import BenchClient, Reply, ReplyError, Server
from tokenbus_cli.bench.clients.openai import OpenAIClient
from tokenbus_cli.bench.clients.sdk import SdkClient
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.wording import Wording
from tokenbus_common.errors import FatalError

TIMEOUT_SECONDS = 600.0
CONNECT_SECONDS = 5.0
MAX_PROBLEMS = 8  # distinct messages of a run; a server's messages may all differ
MAX_PROBLEM_LENGTH = 300


@dataclass
class Run:
    """The totals of one run. A failed request or a reply of the wrong length adds only its time and its count."""

    seconds: float = 0.0
    cpu_seconds: float = 0.0  # the load generator's
    answered: int = 0
    failed: int = 0
    wrong_length: int = 0
    ended_early: int = 0  # of the answered, where that is allowed
    without_usage: int = 0  # of the answered
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_token_seconds: "array[float]" = field(default_factory=lambda: array("f"))
    gap_seconds: "array[float]" = field(default_factory=lambda: array("f"))
    problems: Counter[str] = field(default_factory=Counter)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def requests_per_second(self) -> float:
        return self.answered / self.seconds

    def add_reply(self, job: Job, reply: Reply, start_time: float, allow_eos: bool) -> None:
        arrival_times = reply.arrival_times
        if reply.num_output_tokens is None:
            num_tokens = len(arrival_times)
            # A chunk may hold several tokens, so the count is no proof.
            has_full_length = reply.finish_reason == "length"
        else:
            num_tokens = reply.num_output_tokens
            has_full_length = num_tokens == job.length
        ended_early = allow_eos and num_tokens < job.length and reply.finish_reason != "length"
        if not has_full_length and not ended_early:
            self.wrong_length += 1
            direction = "long" if num_tokens > job.length else "short"
            self._add_problem(f"too {direction}, with finish_reason {reply.finish_reason}")
            return
        self.answered += 1
        if ended_early:
            self.ended_early += 1
        if reply.num_output_tokens is None:
            self.without_usage += 1
        self.tokens += num_tokens
        self.prompt_tokens += reply.num_prompt_tokens
        self.cached_tokens += reply.num_cached_tokens
        self.first_token_seconds.append(arrival_times[0] - start_time)
        self.gap_seconds.extend(map(sub, arrival_times[1:], arrival_times))

    def add_failure(self, problem: str) -> None:
        self.failed += 1
        self._add_problem(problem)

    def _add_problem(self, problem: str) -> None:
        problem = _printable_line(problem)
        if problem not in self.problems and len(self.problems) >= MAX_PROBLEMS:
            problem = "others"
        self.problems[problem] += 1


@dataclass(frozen=True)
class LoadGenerator:
    """Sends jobs to one server, and times them."""

    client: BenchClient
    allow_eos: bool
    timeout: float

    async def run(self, jobs: list[Job], concurrency: int | None, on_done: Callable[[], None] = lambda: None) -> Run:
        """With no concurrency, each job starts when it is due. `on_done` is called as each job ends."""
        run = Run()
        remaining_jobs = iter(jobs)

        async def send(job: Job, start_time: float) -> None:
            try:
                async with asyncio.timeout(self.timeout):
                    reply = await self.client.generate(job)
                run.add_reply(job, reply, start_time, self.allow_eos)
            except ReplyError as error:
                run.add_failure(str(error))
            except TimeoutError:
                run.add_failure(f"not complete after {self.timeout:g} s")
            on_done()

        async def send_one_by_one() -> None:
            for job in remaining_jobs:
                await send(job, time.perf_counter())
                while job.next_turn:
                    await asyncio.sleep(job.pause)
                    job = job.next_turn
                    await send(job, time.perf_counter())

        began = time.perf_counter()
        cpu_before = time.process_time()
        async with asyncio.TaskGroup() as tasks:
            if concurrency:
                for _ in range(concurrency):
                    tasks.create_task(send_one_by_one())
            else:
                for job in remaining_jobs:
                    due = began + job.due
                    await asyncio.sleep(due - time.perf_counter())
                    # A request that starts late has waited since it was due. The loop's timers may also fire early.
                    tasks.create_task(send(job, min(due, time.perf_counter())))
        run.seconds = time.perf_counter() - began
        run.cpu_seconds = time.process_time() - cpu_before
        return run


@asynccontextmanager
async def connect(server: Server, wording: Wording, timeout: float = TIMEOUT_SECONDS) -> AsyncIterator[LoadGenerator]:
    """Raises FatalError unless the server answers. `timeout` is for each request."""
    is_sdk_port = server.url.startswith("tcp://")
    client: BenchClient = SdkClient(server, wording) if is_sdk_port else OpenAIClient(server, wording)
    with closing(client):
        try:
            await asyncio.wait_for(client.connect(), CONNECT_SECONDS)
        except ReplyError as error:
            raise FatalError(f"{server.url}: {_printable_line(str(error))}") from None
        except TimeoutError:
            raise FatalError(f"{server.url}: no answer in {CONNECT_SECONDS:g} s") from None
        yield LoadGenerator(client, wording.allow_eos, timeout)


def run_load(url: str, load: Load, rng: random.Random | None = None, wording: Wording | None = None) -> Run:
    """Run a load once on an http://, https:// or tcp:// address, with no warm-up. Raises if any reply is bad."""

    async def run_once() -> Run:
        async with connect(Server(url), wording or Wording()) as generator:
            jobs = load.jobs(rng or random.Random())
            return await generator.run(jobs, load.concurrency)

    run = uvloop.run(run_once())
    if run.problems:
        raise FatalError(f"{url}: {dict(run.problems)}")
    return run


def _printable_line(message: str) -> str:
    """A server's message, with no control characters that could steer the terminal."""
    characters = [character if character.isprintable() else " " for character in message[:MAX_PROBLEM_LENGTH]]
    return " ".join("".join(characters).split())
