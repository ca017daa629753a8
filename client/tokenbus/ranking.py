"""The result of reranking."""

from dataclasses import dataclass

from tokenbus.errors import InvalidRequestError
from tokenbus.piece import Piece


@dataclass(frozen=True)
class Ranked:
    index: int  # among the documents
    relevance_score: float  # from 0 to 1


def check_top_n(top_n: int | None) -> None:
    if top_n is not None and top_n < 0:
        raise InvalidRequestError("top_n must not be negative")


def rank(replies: list[Piece], top_n: int | None) -> list[Ranked]:
    """A reply's vector is its document's score. Of equal scores, the earlier document comes first."""
    results = [Ranked(index, reply.vector[0]) for index, reply in enumerate(replies)]
    return sorted(results, key=lambda result: -result.relevance_score)[: top_n or None]
