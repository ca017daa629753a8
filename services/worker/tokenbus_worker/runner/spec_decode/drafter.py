"""The interfaces of drafters, and how drafters share a step's token budget among sequences."""

from dataclasses import dataclass
from typing import Protocol

from tokenbus_worker.backends.batch import Ints


@dataclass(frozen=True)
class DraftRequest:
    slot: int
    context: str  # the sequence so far, as `chr(token_id)` for every token, because strings are quick to search
    max_tokens: int


class Drafter(Protocol):
    def __call__(self, requests: list[DraftRequest], token_budget: int) -> list[list[int]]:
        """The draft token ids for every request, at most `token_budget` in all. A draft may be empty."""


class DeviceDrafter(Protocol):
    def write_drafts(self, slots: Ints, context_lens: Ints, draft_lens: Ints) -> object:
        """Queue the work that appends exactly `draft_lens` tokens to these slots, without waiting for the device.

        `context_lens` are the host's, and so too high by `SlotTable.rejected`.
        """


def split_token_budget(max_tokens: list[int], token_budget: int) -> list[int]:
    """The length of every draft. A draft's first token is its likeliest, so all get one before any gets two."""
    draft_lens = [0] * len(max_tokens)
    for depth in range(max(max_tokens)):
        for index, limit in enumerate(max_tokens):
            if token_budget > 0 and depth < limit:
                draft_lens[index] += 1
                token_budget -= 1
    return draft_lens
