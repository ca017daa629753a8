"""The messages that take a request from the gateway through a tokenizer to the scheduler, and their answers."""

from typing import Literal

from tokenbus_common.errors import ErrorCode
from tokenbus_common.protocol.records import Reading, Record, Route
from tokenbus_common.protocol.request import Ask, Sampling


class Encode(Record):
    type: Literal["encode"] = "encode"
    route: Route
    ask: Ask
    patience: float


class Submit(Record):
    type: Literal["submit"] = "submit"
    route: Route
    prompt: list[int]
    output: list[int]
    sampling: Sampling
    stop_tokens: list[int]  # the request's and, unless it ignores them, the model's
    patience: float  # seconds to wait for a group that can hold it
    grammar: str | None = None
    reading: Reading = Reading()
    adapter: int | None = None  # its index in the model's card


class Cancel(Record):
    type: Literal["cancel"] = "cancel"
    attempt: int


class Accepted(Record):
    type: Literal["accepted"] = "accepted"
    attempt: int
    prompt_tokens: int


class Notice(Record):
    """For the gateway's metrics."""

    type: Literal["notice"] = "notice"
    attempt: int
    event: Literal["started", "preempted", "recovered", "drafted"]
    seconds: float = 0  # that it waited to start
    drafted: int = 0  # tokens, since the last such notice
    accepted: int = 0  # of those


class Failed(Record):
    type: Literal["failed"] = "failed"
    attempt: int
    code: ErrorCode
    message: str
