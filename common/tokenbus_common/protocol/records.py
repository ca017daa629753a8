"""The base class of every message, and the records that several messages carry."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field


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
    # The tenant's weight in fair queueing. On a server with no [tenants] it is None, and all keys queue as one.
    weight: Annotated[float, Field(ge=0.01, le=100)] | None = None

    @property
    def queue_name(self) -> str:
        return "" if self.weight is None else self.tenant


class ReasoningMarkers(Record):
    """The texts between which a model reasons."""

    opener: str
    closer: str
    after_closer: str = ""
    before_answer: str = ""  # stands ahead of the content, with or without reasoning


class DeclaredCalls(Record):
    """A format that only the tokenizer's `response_template` describes."""

    openers: list[str]
    closers: list[str]
    special_tokens: list[str]  # that stand inside a call
    response_template: dict[str, Any]


class ParserConfig(Record):
    """What the detokenizer looks for in a reply: reasoning and tool calls."""

    reasoning: ReasoningMarkers | None = None
    starts_in_reasoning: bool = False  # The prompt has opened a reasoning block.
    tool_format: str | DeclaredCalls | None = None  # A string is a key of TOOL_FORMATS.
    # By tool, the JSON types of its parameters. They are left out for a format whose values show their own types.
    tools: dict[str, dict[str, list[str]]] = {}
    parallel_calls: bool = True
    call_salt: int = 0  # makes the call ids of this reply differ from those of other turns
    # SentencePiece puts a space ahead of a text. A chat's reply drops the space, and a completion keeps it.
    strip_prefix_space: bool = False


class Logprobs(Record):
    """The logprobs of a chosen token and of the likeliest tokens, before penalties, grammar and temperature."""

    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]
