"""Encodes a query and a document as one input of a reranker.

The tokenizers library can truncate a pair, but it also builds every combination of the two texts' cut-off parts, which
takes memory quadratic in their length.
"""

import itertools
from dataclasses import dataclass

from tokenbus_tokenizer.encoder import Encoder


@dataclass(frozen=True)
class EncodedPair:
    token_ids: list[int]
    num_second_segment_tokens: int  # at the end, which have the token type 1


class PairEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        # A sample pair shows where the tokenizer puts its special tokens, whose sequence id is None.
        sample = encoder.backend.encode("a", "a")
        tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
        self._layout = [
            (text_index, list(run)) for text_index, run in itertools.groupby(tokens, lambda token: token[0])
        ]
        self._num_special_tokens = sample.sequence_ids.count(None)

    def encode(self, query: str, document: str, max_len: int, max_document_len: int | None) -> EncodedPair:
        query_ids = self._encoder.encode(query, add_special_tokens=False)
        document_ids = self._encoder.encode(document, add_special_tokens=False)[:max_document_len]
        texts = _truncate_longest_first(query_ids, document_ids, max(0, max_len - self._num_special_tokens))
        token_ids: list[int] = []
        num_second_segment_tokens = 0
        for text_index, run in self._layout:
            _, sample_ids, type_ids = zip(*run, strict=True)
            if text_index is None:
                token_ids += sample_ids
                num_second_segment_tokens += sum(map(bool, type_ids))
            else:
                token_ids += texts[text_index]
                num_second_segment_tokens += len(texts[text_index]) if type_ids[0] else 0
        return EncodedPair(token_ids, num_second_segment_tokens)


def _truncate_longest_first(first: list[int], second: list[int], max_len: int) -> tuple[list[int], list[int]]:
    """As in sentence-transformers, the shorter text keeps up to half of the room, and the longer one the rest."""
    shorter_len = min(len(first), len(second), max_len // 2)
    longer_len = max_len - shorter_len
    if len(first) > len(second):
        return first[:longer_len], second[:shorter_len]
    return first[:shorter_len], second[:longer_len]
