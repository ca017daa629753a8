"""The messages between the scheduler and a worker group: a step and its result.

Both are columns: lists of equal length, with one entry for each sequence or token.
"""

from typing import Literal

from tokenbus_common.protocol.records import Record, Score
from tokenbus_common.protocol.request import Sampling

BLOCK_TOKENS = 16


class Join(Record):
    sequence: int
    tokens: list[int]
    prompt_length: int
    computed: int  # tokens whose KV the blocks already hold
    blocks: list[int]
    sampling: Sampling
    stop_tokens: list[int]
    grammar: str | None = None
    score_prompt: bool = False
    adapter: int | None = None
    state: int = 0  # its place in the state cache. A row at position 0 reads nothing from it.


class Step(Record):
    """What has changed since the last step, in the order in which it applies, and what to compute."""

    type: Literal["step"] = "step"
    number: int
    leaves: list[int]
    joins: list[Join]
    grown: list[int]  # sequences, each of which gets the block beside it
    new_blocks: list[int]
    swaps_out: list[tuple[int, int]] = []  # (block, host block), all at once
    swaps_in: list[tuple[int, int]] = []  # (host block, block), all at once
    state_copies: list[tuple[int, int]] = []  # (from, to), one after the other
    sequences: list[int]
    counts: list[int]  # tokens to compute
    drafts: dict[int, int] = {}  # by sequence: the further tokens that the worker may try, after a count of 1


class StepResult(Record):
    type: Literal["step_result"] = "step_result"
    number: int
    sequences: list[int]  # one that has had drafts accepted is here several times in a row
    tokens: list[int]
    stopped: list[int]  # the sequences whose last token here is a stop token
    scores: dict[int, Score] = {}  # by row
    drafted: dict[int, int] = {}  # this and the following are by sequence, for those that have any
    prompt_scores: dict[int, list[Score]] = {}
    vectors: dict[int, list[float]] = {}
    failures: dict[int, str] = {}
