"""What a call returns."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Logprob:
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
    vector: list[float] = field(default_factory=list)


_PLAIN = {"type", "id", "text", "token_ids"}  # as nearly every piece of a stream is


def read_piece(reply: dict[str, Any]) -> Piece:
    if reply.keys() == _PLAIN:
        return Piece(reply["text"], reply["token_ids"])
    usage = reply.get("usage")
    return Piece(
        reply["text"],
        reply["token_ids"],
        reply.get("finish_reason"),
        usage and Usage(usage["prompt_tokens"], usage["completion_tokens"], usage["cached_tokens"]),
        reply.get("reasoning", ""),
        [
            ToolCall(each["index"], each.get("arguments", ""), each.get("id"), each.get("name"))
            for each in reply.get("calls", ())
        ],
        _logprobs(reply, "logprobs"),
        reply.get("echo", ""),
        _logprobs(reply, "prompt_logprobs"),
        reply.get("vector", []),
    )


def _logprobs(holder: dict[str, Any], name: str) -> list[Logprob]:
    return [
        Logprob(each["id"], each["bytes"], each["logprob"], _logprobs(each, "top")) for each in holder.get(name, ())
    ]


def join(pieces: list[Piece]) -> Piece:
    parts = [part for piece in pieces for part in piece.tool_calls]
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=[
            replace(head, arguments="".join(part.arguments for part in parts if part.index == head.index))
            for head in parts
            if head.name
        ],
        logprobs=[each for piece in pieces for each in piece.logprobs],
        echo=pieces[0].echo,
        prompt_logprobs=pieces[0].prompt_logprobs,
    )
