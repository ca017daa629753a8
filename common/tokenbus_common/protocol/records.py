"""The base class of every message, and the records that several messages carry."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A message or a part of one. Each schema is built on first use, since a service needs only a few."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Route(Record):
    """One attempt at a request, and the members that take part in it."""

    request_id: str
    attempt: int  # unique among all gateways; later messages name the attempt by this number alone
    gateway: str
    detokenizer: str
    tenant: str = ""  # every tenant has a prefix cache of its own
    traceparent: str | None = None


class ParserConfig(Record):
    """What the detokenizer looks for in a reply: reasoning and tool calls."""

    # "possible": the reply may open a reasoning block. "begun": the prompt has opened one.
    reasoning: Literal["off", "possible", "begun"] = "off"
    tool_format: str | None = None  # a key of TOOL_FORMATS
    tool_names: list[str] = []
    parallel_calls: bool = True
    call_salt: int = 0  # makes the call ids of this reply differ from those of other turns
    # SentencePiece puts a space ahead of a text. A chat's reply drops the space, and a completion keeps it.
    strip_prefix_space: bool = False


class Logprobs(Record):
    """The logprobs of a chosen token and of the likeliest tokens, before penalties, grammar and temperature."""

    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]
