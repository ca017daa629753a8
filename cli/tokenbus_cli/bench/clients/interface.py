"""What the load generator needs of a client."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenbus_cli.bench.load import Job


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
    """The timing and the token counts of one streamed reply."""

    arrival_times: list[float] = field(default_factory=list)  # of each chunk, by `time.perf_counter`
    finish_reason: str | None = None
    num_output_tokens: int | None = None  # None where the server sends no usage
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0

    def set_usage(self, usage: dict[str, Any]) -> None:
        """Takes the OpenAI API's form, or the SDK protocol's flat one."""
        details = usage.get("prompt_tokens_details") or usage
        self.num_output_tokens = int(usage["completion_tokens"])
        self.num_prompt_tokens = int(usage.get("prompt_tokens") or 0)
        self.num_cached_tokens = int(details.get("cached_tokens") or 0)


class BenchClient(Protocol):
    """`connect` and `generate` raise ReplyError. Neither retries, since that would hide a failure."""

    model: str | None

    async def connect(self) -> None:
        """Check that the server is there, and learn its model's name if none was given."""

    async def generate(self, job: Job) -> Reply: ...

    def close(self) -> None: ...
