"""The messages between the scheduler and a worker group: a step and its result.

Both are columns: lists of equal length, with one entry for each sequence or token.
"""

from typing import Literal

from tokenbus_common.protocol.images import ImageUpdate, PromptImage
from tokenbus_common.protocol.kv_transfer import CacheUpdate
from tokenbus_common.protocol.model_info import AdapterInfo
from tokenbus_common.protocol.records import Logprobs, Record
from tokenbus_common.protocol.request import SamplingParams

BLOCK_SIZE = 16  # tokens in a block of the KV cache
# Beyond a sliding window's own length: it may begin inside a block, and the token in flight may need a further one.
NUM_EXTRA_WINDOW_BLOCKS = 2


class NewSequence(Record):
    """All that a worker must know of a sequence. Later steps name the sequence by its id."""

    sequence_id: int
    token_ids: list[int]  # the prompt, then any output so far
    num_prompt_tokens: int
    num_computed_tokens: int  # the leading tokens whose KV the blocks already hold
    block_table: list[int]
    # The sliding-window layers' block table from this index on. The blocks before it are never read.
    first_window_block: int = 0
    window_block_table: list[int] = []
    sampling: SamplingParams
    stop_token_ids: list[int]
    bad_word_token_ids: list[list[int]] = []
    grammar: str | None = None
    wants_prompt_logprobs: bool = False
    adapter_index: int | None = None  # the slot that holds the sequence's adapter
    images: list[PromptImage] = []
    image_ids: list[int] = []  # of the last of those images, whose tokens are not all computed yet
    dimensions: int | None = None  # of an embedding
    num_instruction_tokens: int = 0  # the first tokens of an embedding's input, up to the end of the model's prompt
    num_second_segment_tokens: int = 0  # the last tokens of a reranker's prompt, which have the token type 1
    state_slot: int = 0  # in a hybrid model's state cache. A sequence that starts at position 0 ignores the contents.


class Step(Record):
    """Scheduler to every rank: the changes since the last step, in the order in which they apply, then the batch.

    A step with no batch changes no sequence, and has no result.
    """

    type: Literal["step"] = "step"
    number: int  # counts up from 0, so that a worker notices a gap

    cache_update: CacheUpdate | None = None
    image_update: ImageUpdate | None = None
    removed_ids: list[int]
    new_sequences: list[NewSequence]
    # The sequence new_block_owners[i] appends new_blocks[i] to its block table.
    new_block_owners: list[int]
    new_blocks: list[int]
    swaps_out: list[tuple[int, int]] = []  # (block, host block); all are read before any swap in is written
    swaps_in: list[tuple[int, int]] = []  # (host block, block)
    # The same four, for the blocks of the sliding-window layers.
    new_window_block_owners: list[int] = []
    new_window_blocks: list[int] = []
    window_swaps_out: list[tuple[int, int]] = []
    window_swaps_in: list[tuple[int, int]] = []
    state_copies: list[tuple[int, int]] = []  # (source slot, target slot), one after the other

    sequence_ids: list[int]
    num_scheduled_tokens: list[int]
    # By sequence id: the positions that a decode may take after its one scheduled token, by drafts or further steps.
    num_lookahead_tokens: dict[int, int] = {}
    # Above 1 this is a multi-step, in which every sequence decodes and has lookahead. The worker repeats the batch up
    # to this often, and stops sooner if a sequence ends or has no position left, or if the next Step arrives.
    max_steps: int = 1


class LoadAdapter(Record):
    """Scheduler to every rank: fill a slot. Earlier steps still need its old contents, and later ones do not wait."""

    type: Literal["load_adapter"] = "load_adapter"
    slot: int
    adapter: AdapterInfo


class AdapterLoaded(Record):
    """Every rank to scheduler: the answer to a LoadAdapter. No step names the slot until all ranks have answered."""

    type: Literal["adapter_loaded"] = "adapter_loaded"
    slot: int
    failure: str | None = None  # why the slot is not filled


class StepResult(Record):
    """Rank 0 to scheduler: a row for each sampled token."""

    type: Literal["step_result"] = "step_result"
    number: int
    sequence_ids: list[int]  # accepted draft tokens and a multi-step give a sequence several rows, in order
    token_ids: list[int]
    stopped_ids: list[int]  # the sequences whose last row is a stop token
    logprobs: dict[int, Logprobs] = {}  # by row
    num_steps: int = 1  # that the worker has run for the Step

    # These are by sequence id, and list only the sequences that have any.
    num_draft_tokens: dict[int, int] = {}
    prompt_logprobs: dict[int, list[Logprobs]] = {}
    embeddings: dict[int, list[float]] = {}
    failures: dict[int, str] = {}
