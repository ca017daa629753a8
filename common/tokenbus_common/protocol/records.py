"""The base class of every message, and the records that several messages carry."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Route(Record):
    """One attempt at a request, and who takes part in it."""

    request_id: str
    attempt: int  # unique among all gateways; messages after the first name only this
    gateway: str
    detokenizer: str
    tenant: str = ""  # each has a prefix cache of its own
    traceparent: str | None = None


class ParserConfig(Record):
    """What the detokenizer is to look for in a reply."""

    reasoning: Literal["off", "possible", "begun"] = "off"  # begun: the prompt has opened it
    tool_format: str | None = None
    tool_names: list[str] = []
    parallel_calls: bool = True
    call_salt: int = 0  # tells this reply's call ids from those of other turns
    strip_prefix_space: bool = False  # the reply begins a text of its own, where a completion continues its prompt


class Logprobs(Record):
    """A token's log-probability under the model itself, before any penalty, and the likeliest tokens'."""

    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]
