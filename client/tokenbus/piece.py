"""What a call returns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Piece:
    """A part of a reply, or all of it. Only the last part has a finish reason and the usage."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None
    usage: Usage | None = None


def join(pieces: list[Piece]) -> Piece:
    tokens = [token for piece in pieces for token in piece.token_ids]
    return Piece("".join(piece.text for piece in pieces), tokens, pieces[-1].finish_reason, pieces[-1].usage)
