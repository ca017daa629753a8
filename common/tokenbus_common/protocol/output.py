"""The messages that take a reply from the scheduler through a detokenizer to the gateway.

Those that go out at every step are columns: lists of equal length, with one entry for each token.
"""

from typing import Literal, NamedTuple

from tokenbus_common.protocol.records import Logprobs, ParserConfig, Record, Route
from tokenbus_common.protocol.request import FinishReason, SamplingParams


class StartOutput(Record):
    """Sent just ahead of an attempt's first token."""

    type: Literal["start_output"] = "start_output"
    route: Route
    output_token_ids: list[int]
    sampling: SamplingParams
    num_cached_tokens: int
    parser_config: ParserConfig = ParserConfig()
    echo_token_ids: list[int] = []  # the prompt, if it is to come back
    prompt_logprobs: list[Logprobs] = []  # of all its tokens but the first


class Tokens(Record):
    type: Literal["tokens"] = "tokens"
    attempts: list[int]
    token_ids: list[int]
    finish_reasons: dict[int, FinishReason]  # attempts whose last token is here
    logprobs: dict[int, Logprobs] = {}  # by row


class AbortOutput(Record):
    """The attempt has ended with no last token."""

    type: Literal["abort_output"] = "abort_output"
    attempt: int


class DirectResult(Record):
    """The whole of a reply that is not generated."""

    type: Literal["direct_result"] = "direct_result"
    attempt: int
    token_ids: list[int] = []
    text: str = ""
    embedding: list[float] = []


class OutputEnd(Record):
    finish_reason: FinishReason
    num_cached_tokens: int
    at_stop_string: bool = False


class TokenLogprob(NamedTuple):
    id: int
    bytes: bytes
    special: bool
    logprob: float | None  # None for a prompt's first token


class PositionLogprobs(Record):
    """The chosen token, then the likeliest in its place. Records in place of columns would take 20 times as long."""

    token_ids: list[int]
    token_bytes: list[bytes]
    is_special: list[bool]
    logprobs: list[float | None]

    @property
    def chosen(self) -> TokenLogprob:
        return TokenLogprob(self.token_ids[0], self.token_bytes[0], self.is_special[0], self.logprobs[0])

    @property
    def top(self) -> list[TokenLogprob]:
        return list(map(TokenLogprob, self.token_ids, self.token_bytes, self.is_special, self.logprobs))[1:]


class ToolCallDelta(Record):
    """A call's first part has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class OutputExtras(Record):
    """What a token brings besides its text."""

    reasoning: str = ""
    calls: list[ToolCallDelta] = []
    logprobs: list[PositionLogprobs] = []
    echo: str = ""
    prompt_logprobs: list[PositionLogprobs] = []


class Output(Record):
    type: Literal["output"] = "output"
    attempts: list[int]
    token_ids: list[int]
    texts: list[str]
    ends: dict[int, OutputEnd]
    extras: dict[int, OutputExtras] = {}  # by row
