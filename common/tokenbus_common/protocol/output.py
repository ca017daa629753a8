"""The messages that take a reply from the scheduler through a detokenizer to the gateway.

Those that go out at every step are columns: lists of equal length, with one row for each token.
"""

from typing import Literal, NamedTuple

from tokenbus_common.protocol.records import Logprobs, ParserConfig, Record, Route
from tokenbus_common.protocol.request import FinishReason, SamplingParams


class StartOutput(Record):
    """Scheduler to detokenizer, just ahead of an attempt's first token."""

    type: Literal["start_output"] = "start_output"
    route: Route
    output_token_ids: list[int]  # delivered by earlier attempts; the detokenizer replays them to rebuild its state
    sampling: SamplingParams
    num_cached_tokens: int
    parser_config: ParserConfig = ParserConfig()
    echo_token_ids: list[int] = []  # the prompt, if the request sets `echo`
    prompt_logprobs: list[Logprobs] = []  # for every prompt token but the first


class Tokens(Record):
    """Scheduler to detokenizer: the tokens of one StepResult."""

    type: Literal["tokens"] = "tokens"
    attempts: list[int]
    token_ids: list[int]
    finish_reasons: dict[int, FinishReason]  # by attempt, for the attempts that end with their last row here
    logprobs: dict[int, Logprobs] = {}  # by row


class AbortOutput(Record):
    """Scheduler to detokenizer: the attempt was cancelled or has failed, and no more tokens come."""

    type: Literal["abort_output"] = "abort_output"
    attempt: int


class DirectResult(Record):
    """To the gateway: the whole result of a request to tokenize, detokenize or embed."""

    type: Literal["direct_result"] = "direct_result"
    attempt: int
    token_ids: list[int] = []
    text: str = ""
    embedding: list[float] = []


class OutputEnd(Record):
    """How a reply has ended."""

    finish_reason: FinishReason
    num_cached_tokens: int
    stop_string: str | None = None  # the one that ended the reply


class TokenLogprob(NamedTuple):
    """One token with its logprob. The field names are those of the SDK's protocol."""

    id: int
    bytes: bytes
    special: bool
    logprob: float | None  # None for a prompt's first token


class PositionLogprobs(Record):
    """The chosen token at one position, then the likeliest tokens there.

    These are columns, since a record for each token would take 20 times as long to validate.
    """

    token_ids: list[int]
    token_bytes: list[bytes]
    is_special: list[bool]
    logprobs: list[float | None]

    @property
    def chosen(self) -> TokenLogprob:
        return TokenLogprob(self.token_ids[0], self.token_bytes[0], self.is_special[0], self.logprobs[0])

    @property
    def top(self) -> list[TokenLogprob]:
        tokens = list(map(TokenLogprob, self.token_ids, self.token_bytes, self.is_special, self.logprobs))
        return tokens[1:]


class ToolCallDelta(Record):
    """A part of a tool call. Only the first part of a call has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class OutputExtras(Record):
    """What a token brings besides its text. The field names are those of the SDK's protocol."""

    reasoning: str = ""
    calls: list[ToolCallDelta] = []
    logprobs: list[PositionLogprobs] = []
    echo: str = ""
    prompt_logprobs: list[PositionLogprobs] = []


class Output(Record):
    """Detokenizer to gateway: the tokens of one StepResult, each with the text that it releases."""

    type: Literal["output"] = "output"
    attempts: list[int]
    token_ids: list[int]
    texts: list[str]
    ends: dict[int, OutputEnd]  # by attempt
    extras: dict[int, OutputExtras] = {}  # by row
