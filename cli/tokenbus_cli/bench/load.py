"""Loads: how many requests, how long, and how they arrive."""

import random
from dataclasses import dataclass
from typing import NamedTuple

Span = tuple[int, int]  # the least and the most


class Job(NamedTuple):
    """One request of a load."""

    prompt: list[int]
    length: int  # of the reply
    due: float = 0.0  # with an arrival rate: the seconds into the run at which the request starts
    next_turn: "Job | None" = None  # of the same conversation
    pause: float = 0.0  # the seconds between this request's end and the next turn


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int | None  # None: at `rate`, however many are open
    prompt_tokens: Span  # after the common prefix
    reply_tokens: Span
    common_prefix: int = 0
    rate: float | None = None  # requests a second
    token_ids: Span = (1000, 29999)  # within most vocabularies, and clear of their special tokens
    # Above 1, the requests are conversations of this many turns. Each prompt is the last one and `turn_tokens` more.
    turns: int = 1
    turn_tokens: int = 0
    max_pause: float = 0.0  # between two turns, in seconds

    def __post_init__(self) -> None:
        if (self.concurrency is None) == (self.rate is None):
            raise ValueError("a load has either a concurrency or a rate")

    def jobs(self, rng: random.Random) -> list[Job]:
        """Random tokens, so that nothing is cached from an earlier run. A conversation is listed by its first turn."""
        lowest, highest = self.token_ids
        token_ids = list(range(lowest, highest + 1))  # a list, so that the prompts share the integer objects
        prefix = rng.choices(token_ids, k=self.common_prefix)
        num_jobs = self.requests // self.turns
        lengths = [(rng.randint(*self.prompt_tokens), rng.randint(*self.reply_tokens)) for _ in range(num_jobs)]
        jobs = []
        due = 0.0
        for prompt_length, reply_length in lengths:
            first_turn = Job(prefix + rng.choices(token_ids, k=prompt_length), reply_length, due)
            jobs.append(self._with_later_turns(first_turn, self.turns - 1, token_ids, rng))
            if self.rate:
                due += rng.expovariate(self.rate)
        return jobs

    def _with_later_turns(self, job: Job, num_turns: int, token_ids: list[int], rng: random.Random) -> Job:
        """Random tokens stand for the reply and a tool's result, so that every server gets the same history."""
        if not num_turns:
            return job
        next_turn = Job(job.prompt + rng.choices(token_ids, k=self.turn_tokens), rng.randint(*self.reply_tokens))
        next_turn = self._with_later_turns(next_turn, num_turns - 1, token_ids, rng)
        return job._replace(next_turn=next_turn, pause=rng.uniform(0, self.max_pause))

    def describe(self) -> tuple[str, str]:
        """Two phrases: how the requests arrive, and how long they are."""
        pace = f"{self.rate:g} a second" if self.rate else f"{self.concurrency:,} at once"
        arrivals = f"{self.requests:,} requests, {pace}" if self.requests > 1 else "1 request"
        prefix = f"{self.common_prefix:,} common + " if self.common_prefix else ""
        growth = ""
        if self.turns > 1:
            arrivals = f"{self.requests // self.turns:,} conversations of {self.turns} turns"
            growth = f" + {self.turn_tokens:,} a turn"
        lengths = f"{prefix}{_format_span(self.prompt_tokens)}{growth} in, {_format_span(self.reply_tokens)} out"
        return arrivals, lengths


def _format_span(span: Span) -> str:
    least, most = span
    return f"{least:,}" if least == most else f"{least:,}-{most:,}"


DEFAULT_LOADS = {
    "solo": Load(requests=2, concurrency=1, prompt_tokens=(32, 32), reply_tokens=(128, 128)),
    "few": Load(requests=8, concurrency=4, prompt_tokens=(32, 96), reply_tokens=(64, 128)),
    "crowd": Load(requests=32, concurrency=16, prompt_tokens=(32, 128), reply_tokens=(32, 128)),
    "prefix": Load(requests=16, concurrency=8, prompt_tokens=(16, 48), reply_tokens=(32, 64), common_prefix=768),
    "long": Load(requests=1, concurrency=1, prompt_tokens=(2048, 2048), reply_tokens=(64, 64)),
}
# These are short enough for a model of a billion weights or more on a few cores.
LOADS = DEFAULT_LOADS | {
    "decode": Load(requests=1, concurrency=1, prompt_tokens=(8, 8), reply_tokens=(96, 96)),
    "prefill": Load(requests=1, concurrency=1, prompt_tokens=(512, 512), reply_tokens=(4, 4)),
    "batch": Load(requests=16, concurrency=16, prompt_tokens=(16, 16), reply_tokens=(32, 32)),
}
# Each conversation grows to 4,000 tokens, and all of them to 32,000.
LOADS["agents"] = Load(
    requests=96, concurrency=8, prompt_tokens=(700, 700), reply_tokens=(8, 24), turns=12, turn_tokens=300, max_pause=2
)
