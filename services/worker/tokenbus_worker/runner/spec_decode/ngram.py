"""Drafting by lookup: what followed the sequence's last few tokens when they came before."""

from itertools import cycle, islice

from tokenbus_worker.runner.spec_decode.decoder import DraftRequest, share_rows

MATCHES = {8: 16, 4: 4, 3: 2}  # the tokens that match, and how far that is trusted


def propose_ngram(wishes: list[DraftRequest], rows: int) -> list[list[int]]:
    drafts = [_sequel(wish.tokens, wish.most) for wish in wishes]
    return [draft[:count] for draft, count in zip(drafts, share_rows(list(map(len, drafts)), rows), strict=True)]


def _sequel(tokens: str, most: int) -> list[int]:
    for length, trusted in MATCHES.items():
        if (start := tokens.rfind(tokens[-length:], 0, -1)) >= 0:
            sequel = tokens[start + length : start + length + most]  # if it reaches the end, the text is repeating
            return list(map(ord, islice(cycle(sequel), min(most, trusted))))
    return []
