"""The messages between the scheduler and a worker group: a step and its result.

Both are columns: lists of equal length, with one entry for each sequence or token.
"""

from typing import Literal

from tokenbus_common.protocol.records import Logprobs, Record
from tokenbus_common.protocol.request import SamplingParams

BLOCK_SIZE = 16


class NewSequence(Record):
    sequence_id: int
    token_ids: list[int]
    num_prompt_tokens: int
    num_computed_tokens: int  # tokens whose KV the blocks already hold
    block_table: list[int]
    sampling: SamplingParams
    stop_token_ids: list[int]
    grammar: str | None = None
    wants_prompt_logprobs: bool = False
    adapter_index: int | None = None
    state_slot: int = 0  # its place in the state cache. A row at position 0 reads nothing from it.


class Step(Record):
    """What has changed since the last step, in the order in which it applies, and what to compute."""

    type: Literal["step"] = "step"
    number: int
    removed_ids: list[int]
    new_sequences: list[NewSequence]
    new_block_owners: list[int]  # sequences, each of which gets the block beside it
    new_blocks: list[int]
    swaps_out: list[tuple[int, int]] = []  # (block, host block), all at once
    swaps_in: list[tuple[int, int]] = []  # (host block, block), all at once
    state_copies: list[tuple[int, int]] = []  # (from, to), one after the other
    sequence_ids: list[int]
    num_scheduled_tokens: list[int]  # tokens to compute
    max_draft_tokens: dict[int, int] = {}  # by sequence: the further tokens that the worker may try, after a count of 1


class StepResult(Record):
    type: Literal["step_result"] = "step_result"
    number: int
    sequence_ids: list[int]  # one that has had drafts accepted is here several times in a row
    token_ids: list[int]
    stopped_ids: list[int]  # the sequences whose last token here is a stop token
    logprobs: dict[int, Logprobs] = {}  # by row
    num_draft_tokens: dict[int, int] = {}  # this and the following are by sequence, for those that have any
    prompt_logprobs: dict[int, list[Logprobs]] = {}
    embeddings: dict[int, list[float]] = {}
    failures: dict[int, str] = {}
