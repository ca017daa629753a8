"""The messages that take a request from the gateway through a tokenizer to the scheduler, and their answers."""

from typing import Literal

from tokenbus_common.errors import ErrorCode
from tokenbus_common.protocol.records import ParserConfig, Record, Route
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams


class Encode(Record):
    type: Literal["encode"] = "encode"
    route: Route
    request: InferenceRequest
    recovery_timeout: float


class Submit(Record):
    type: Literal["submit"] = "submit"
    route: Route
    prompt_token_ids: list[int]
    output_token_ids: list[int]
    sampling: SamplingParams
    stop_token_ids: list[int]  # the request's and, unless it ignores them, the model's
    recovery_timeout: float  # seconds to wait for a group that can hold it
    grammar: str | None = None
    parser_config: ParserConfig = ParserConfig()
    adapter_index: int | None = None  # its index in the model's card


class Cancel(Record):
    type: Literal["cancel"] = "cancel"
    attempt: int


class Accepted(Record):
    type: Literal["accepted"] = "accepted"
    attempt: int
    num_prompt_tokens: int


class MetricEvent(Record):
    """For the gateway's metrics."""

    type: Literal["metric_event"] = "metric_event"
    attempt: int
    event: Literal["started", "preempted", "recovered", "drafted"]
    queue_seconds: float = 0  # that it waited to start
    num_draft_tokens: int = 0  # tokens, since the last such notice
    num_accepted_tokens: int = 0  # of those


class Failed(Record):
    type: Literal["failed"] = "failed"
    attempt: int
    code: ErrorCode
    message: str
