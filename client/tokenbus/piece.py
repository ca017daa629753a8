"""What a call returns, and how it is parsed from a gateway's replies."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability. `top` has the likeliest tokens at the same position."""

    id: int
    bytes: bytes
    logprob: float | None  # None for a prompt's first token
    top: list["Logprob"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, a call comes in parts with one index, of which the first has the id and the name."""

    index: int
    arguments: str  # JSON
    id: str | None
    name: str | None


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of a reply, or all of it. Only the last part has a finish reason and the usage."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    usage: Usage | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    echo: str = ""
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    vector: list[float] = field(default_factory=list)  # the embedding


_PLAIN_PIECE_KEYS = {"type", "id", "text", "token_ids"}  # Nearly every piece of a stream has only these keys.


def parse_piece(reply: dict[str, Any]) -> Piece:
    if reply.keys() == _PLAIN_PIECE_KEYS:
        return Piece(reply["text"], reply["token_ids"])
    return Piece(
        text=reply["text"],
        token_ids=reply["token_ids"],
        finish_reason=reply.get("finish_reason"),
        usage=_parse_usage(reply.get("usage")),
        reasoning=reply.get("reasoning", ""),
        tool_calls=[_parse_tool_call(fields) for fields in reply.get("calls", ())],
        logprobs=[_parse_logprob(fields) for fields in reply.get("logprobs", ())],
        echo=reply.get("echo", ""),
        prompt_logprobs=[_parse_logprob(fields) for fields in reply.get("prompt_logprobs", ())],
        vector=reply.get("vector", []),
    )


def _parse_usage(fields: dict[str, int] | None) -> Usage | None:
    if fields is None:
        return None
    return Usage(
        prompt_tokens=fields["prompt_tokens"],
        completion_tokens=fields["completion_tokens"],
        cached_tokens=fields["cached_tokens"],
    )


def _parse_tool_call(fields: dict[str, Any]) -> ToolCall:
    return ToolCall(
        index=fields["index"], arguments=fields.get("arguments", ""), id=fields.get("id"), name=fields.get("name")
    )


def _parse_logprob(fields: dict[str, Any]) -> Logprob:
    top = list(map(_parse_logprob, fields.get("top", ())))
    return Logprob(fields["id"], fields["bytes"], fields["logprob"], top)


def join_pieces(pieces: list[Piece]) -> Piece:
    """Concatenate all the pieces of one reply."""
    token_ids: list[int] = []
    tool_call_deltas: list[ToolCall] = []
    logprobs: list[Logprob] = []
    for piece in pieces:
        token_ids += piece.token_ids
        tool_call_deltas += piece.tool_calls
        logprobs += piece.logprobs
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=token_ids,
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=_join_tool_calls(tool_call_deltas),
        logprobs=logprobs,
        echo=pieces[0].echo,
        prompt_logprobs=pieces[0].prompt_logprobs,
    )


def _join_tool_calls(deltas: list[ToolCall]) -> list[ToolCall]:
    first_deltas = [delta for delta in deltas if delta.name]
    tool_calls = []
    for first in first_deltas:
        arguments = "".join(delta.arguments for delta in deltas if delta.index == first.index)
        tool_calls.append(replace(first, arguments=arguments))
    return tool_calls
