"""Loads: how many requests, how long, and how they arrive."""

import random
from dataclasses import dataclass
from typing import NamedTuple

Span = tuple[int, int]  # the least and the most


class Job(NamedTuple):
    prompt: list[int]
    length: int  # of the reply
    due: float = 0.0  # seconds into the run, at an arrival rate


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int | None  # None: at `rate`, however many are open
    prompt_tokens: Span  # after the common prefix
    reply_tokens: Span
    common_prefix: int = 0
    rate: float | None = None  # requests a second
    token_ids: Span = (1000, 29999)  # within most vocabularies, and clear of their special tokens

    def __post_init__(self) -> None:
        if (self.concurrency is None) == (self.rate is None):
            raise ValueError("a load has either a concurrency or a rate")

    def jobs(self, rng: random.Random) -> list[Job]:
        """Random tokens, so that nothing is cached from an earlier run."""
        ids = list(range(self.token_ids[0], self.token_ids[1] + 1))  # so that the prompts share these objects
        prefix, jobs, due = rng.choices(ids, k=self.common_prefix), [], 0.0
        sizes = [(rng.randint(*self.prompt_tokens), rng.randint(*self.reply_tokens)) for _ in range(self.requests)]
        for prompt, reply in sizes:
            jobs.append(Job(prefix + rng.choices(ids, k=prompt), reply, due))
            due += rng.expovariate(self.rate) if self.rate else 0
        return jobs

    def describe(self) -> tuple[str, str]:
        """Its pace and its sizes."""
        pace = f"{self.rate:g} a second" if self.rate else f"{self.concurrency:,} at once"
        prefix = f"{self.common_prefix:,} common + " if self.common_prefix else ""
        sizes = f"{prefix}{_span(self.prompt_tokens)} in, {_span(self.reply_tokens)} out"
        return f"{self.requests:,} requests, {pace}" if self.requests > 1 else "1 request", sizes


def _span(span: Span) -> str:
    return "-".join(f"{end:,}" for end in dict.fromkeys(span))


LOADS = {
    "solo": Load(2, 1, (32, 32), (128, 128)),
    "few": Load(8, 4, (32, 96), (64, 128)),
    "crowd": Load(32, 16, (32, 128), (32, 128)),
    "prefix": Load(16, 8, (16, 48), (32, 64), common_prefix=768),
    "long": Load(1, 1, (2048, 2048), (64, 64)),
}
