"""What the load generator needs of a way to reach a server."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenbus_cli.bench.load import Job

ANSWER_SECONDS = 5.0  # for a server to show that it is there


class ReplyError(Exception):
    """One request has failed."""


@dataclass(frozen=True)
class Server:
    url: str
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    server_key: str | None = field(default=None, repr=False)  # the text of sdk.pub


@dataclass(slots=True)
class Reply:
    arrivals: list[float] = field(default_factory=list)  # of its pieces, by `time.perf_counter`
    finish_reason: str | None = None
    tokens: int | None = None  # None where the server sends no usage
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def take_usage(self, usage: dict[str, Any]) -> None:
        details = usage.get("prompt_tokens_details") or usage
        self.tokens, self.prompt_tokens = int(usage["completion_tokens"]), int(usage.get("prompt_tokens") or 0)
        self.cached_tokens = int(details.get("cached_tokens") or 0)


class Caller(Protocol):
    """`greet` and `ask` raise ReplyError. Neither tries again, which would hide a failure."""

    model: str | None

    async def greet(self) -> None: ...

    async def ask(self, job: Job) -> Reply: ...

    def close(self) -> None: ...
