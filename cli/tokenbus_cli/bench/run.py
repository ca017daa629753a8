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

from tokenbus_cli.bench.interface import ANSWER_SECONDS, Caller, Reply, ReplyError, Server
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.openai import OpenAICaller
from tokenbus_cli.bench.sdk import SdkCaller
from tokenbus_cli.bench.wording import Wording
from tokenbus_common.errors import FatalError

TIMEOUT_SECONDS = 600.0
MAX_PROBLEMS, MAX_PROBLEM_LENGTH = 8, 300  # a server's messages may all differ


@dataclass
class Run:
    """Failed requests and replies of the wrong length take their time, and add to no figure but their counts."""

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

    def add_reply(self, job: Job, reply: Reply, sent: float, allow_eos: bool) -> None:
        arrivals = reply.arrivals
        tokens = len(arrivals) if reply.tokens is None else reply.tokens
        early = allow_eos and tokens < job.length and reply.finish_reason != "length"
        # Without a usage only the finish reason tells: a piece may hold several tokens.
        whole = reply.finish_reason == "length" if reply.tokens is None else tokens == job.length
        if not (whole or early):
            self.wrong_length += 1
            self._note(f"too {'long' if tokens > job.length else 'short'}, with finish_reason {reply.finish_reason}")
            return
        self.answered += 1
        self.ended_early += early
        self.without_usage += reply.tokens is None
        self.tokens += tokens
        self.prompt_tokens += reply.prompt_tokens
        self.cached_tokens += reply.cached_tokens
        self.first_token_seconds.append(arrivals[0] - sent)
        self.gap_seconds.extend(map(sub, arrivals[1:], arrivals))

    def add_failure(self, problem: str) -> None:
        self.failed += 1
        self._note(problem)

    def _note(self, problem: str) -> None:
        problem = _one_line(problem)
        self.problems[problem if problem in self.problems or len(self.problems) < MAX_PROBLEMS else "others"] += 1


@dataclass(frozen=True)
class Driver:
    caller: Caller
    allow_eos: bool
    timeout: float

    async def run(self, jobs: list[Job], concurrency: int | None, advance: Callable[[], None] = lambda: None) -> Run:
        """With no concurrency, each job starts when it is due."""
        run, backlog = Run(), iter(jobs)

        async def ask(job: Job, sent: float) -> None:
            try:
                async with asyncio.timeout(self.timeout):
                    run.add_reply(job, await self.caller.ask(job), sent, self.allow_eos)
            except ReplyError as error:
                run.add_failure(str(error))
            except TimeoutError:
                run.add_failure(f"not complete after {self.timeout:g} s")
            advance()

        async def user() -> None:
            for job in backlog:
                await ask(job, time.perf_counter())

        began, cpu_before = time.perf_counter(), time.process_time()
        async with asyncio.TaskGroup() as tasks:
            if concurrency:
                for _ in range(concurrency):
                    tasks.create_task(user())
            else:
                for job in backlog:
                    await asyncio.sleep(began + job.due - time.perf_counter())
                    # A request that starts late has waited since it was due; the loop's timers may be early, too.
                    tasks.create_task(ask(job, min(began + job.due, time.perf_counter())))
        run.seconds, run.cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_before
        return run


@asynccontextmanager
async def connect(server: Server, wording: Wording, timeout: float = TIMEOUT_SECONDS) -> AsyncIterator[Driver]:
    caller: Caller = (SdkCaller if server.url.startswith("tcp://") else OpenAICaller)(server, wording)
    with closing(caller):
        try:
            await asyncio.wait_for(caller.greet(), ANSWER_SECONDS)
        except ReplyError as error:
            raise FatalError(f"{server.url}: {_one_line(str(error))}") from None
        except TimeoutError:
            raise FatalError(f"{server.url}: no answer in {ANSWER_SECONDS:g} s") from None
        yield Driver(caller, wording.allow_eos, timeout)


def run_load(url: str, load: Load, rng: random.Random | None = None, wording: Wording | None = None) -> Run:
    """Against an http://, https:// or tcp:// address, with no warm-up. Raises unless every reply is whole."""

    async def once() -> Run:
        async with connect(Server(url), wording or Wording()) as driver:
            return await driver.run(load.jobs(rng or random.Random()), load.concurrency)

    run = uvloop.run(once())
    if run.problems:
        raise FatalError(f"{url}: {dict(run.problems)}")
    return run


def _one_line(said: str) -> str:
    """What a server says must not steer the terminal."""
    return " ".join("".join(each if each.isprintable() else " " for each in said[:MAX_PROBLEM_LENGTH]).split())
