"""What the scheduler knows of one attempt at a request."""

import sys

from tokenbus_common.protocol.images import PromptImage
from tokenbus_common.protocol.kv_transfer import BlockHash
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.output import StartOutput
from tokenbus_common.protocol.records import Logprobs
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence
from tokenbus_common.tracing import Span
from tokenbus_scheduler.block_hash import extend_block_hashes, image_salts, root_hash
from tokenbus_scheduler.tenant import Tenant

# After one crash a sequence is still batched with others, since most workers die of other causes than a request.
ISOLATE_AFTER_CRASHES = 2
FAIL_AFTER_CRASHES = 4

# Upper estimates of a waiting sequence's memory.
BYTES_PER_SEQUENCE = 8 << 10
BYTES_PER_TOKEN = 48  # A list entry, an integer object and a share of a block hash.
BYTES_PER_ENTRY = 128  # In the logit bias, the stop tokens, the stop strings, the bad words and the tool names.
BYTES_PER_CHARACTER = 8  # The widest code point, and the UTF-8 that Python caches beside it.

QueueKey = tuple[int, int]  # (priority, arrival index). The lowest leaves the queue first.


def num_blocks_for(num_tokens: int) -> int:
    return (num_tokens + BLOCK_SIZE - 1) // BLOCK_SIZE


class Sequence:
    """An attempt's tokens and progress. The object outlives preemption and the loss of a worker group."""

    # Past 30 attributes, instances stop sharing their dictionaries' keys, which would slow every step.
    __slots__ = (
        "_block_hashes",
        "_image_salts",
        "_num_parameter_bytes",
        "adapter",
        "adapter_index",
        "admitted_len",
        "arrival_time",
        "attempt",
        "bad_word_token_ids",
        "block_table",
        "cacheable",
        "crash_count",
        "detokenizer",
        "dimensions",
        "fast_append_until",
        "fast_schedule_until",
        "first_window_block",
        "grammar",
        "id",
        "images",
        "is_embedding",
        "is_open_ended",
        "max_len",
        "num_accepted_tokens",
        "num_cached_tokens",
        "num_computed_tokens",
        "num_draft_tokens",
        "num_ever_computed_tokens",
        "num_hashed_blocks",
        "num_instruction_tokens",
        "num_prompt_tokens",
        "num_second_segment_tokens",
        "numerics_id",
        "output_snapshot_hash",
        "output_started",
        "parser_config",
        "priority",
        "prompt_logprobs",
        "queue_key",
        "recovery_timeout",
        "resumable_window_blocks",
        "root_hash",
        "route",
        "sampling",
        "snapshot_positions",
        "span",
        "state_slot",
        "stop_token_ids",
        "tenant",
        "token_ids",
        "window_block_table",
    )

    def __init__(self, submit: Submit, arrival_index: int, model: ModelInfo, max_seq_len: int, now: float) -> None:
        """`max_seq_len` is what the largest KV cache holds."""
        # The request.
        self.route = submit.route
        self.attempt = submit.route.attempt
        self.tenant: Tenant  # Set by SequenceTable.add.
        self.detokenizer = sys.intern(submit.route.detokenizer)  # Interned, as it is compared for every row.
        self.sampling = _without_structured_outputs(submit.sampling)
        self.stop_token_ids = submit.stop_token_ids
        self.bad_word_token_ids = submit.bad_word_token_ids
        self.grammar = submit.grammar
        self.parser_config = submit.parser_config
        self.adapter = submit.adapter
        self.images = submit.images
        self._image_salts = image_salts(submit.images)
        self.dimensions = submit.dimensions
        self.num_instruction_tokens = submit.num_instruction_tokens
        self.num_second_segment_tokens = submit.num_second_segment_tokens
        self.recovery_timeout = submit.recovery_timeout
        self.num_prompt_tokens = len(submit.prompt_token_ids)
        self.max_len = _max_len(submit, model)
        # Such a reply ends where the largest KV cache does, if that comes before max_len.
        self.is_open_ended = submit.sampling.max_tokens is None or self.max_len > max_seq_len
        self.priority = submit.sampling.priority  # The lower, the more urgent.
        self.queue_key: QueueKey = (self.priority, arrival_index)
        self.arrival_time = now
        self._num_parameter_bytes = _num_parameter_bytes(submit)
        # An embedding's tokens all attend to each other, so they are computed in one step and never cached.
        self.is_embedding = model.is_embedding_model

        # The progress, which is kept from one group to the next.
        self.token_ids = submit.prompt_token_ids + submit.output_token_ids
        self.span = Span("queue", submit.route.traceparent)
        self.num_cached_tokens: int | None = None  # The prompt's prefix cache hit, when it was first admitted.
        self.output_started = False  # Whether the detokenizer has been sent a StartOutput.
        self.crash_count = 0  # Workers that were lost with the sequence in flight, since its last token.
        self.numerics_id: str | None = None  # That of the group which gave the last token.
        # The most that were computed before the present admission, by this attempt or an earlier one.
        self.num_ever_computed_tokens = len(self.token_ids) - 1 if submit.output_token_ids else 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self.output_snapshot_hash: BlockHash | None = None  # Of the latest state snapshot past the prompt.
        adapter_digest = submit.adapter.digest if submit.adapter else None
        self.root_hash = root_hash(submit.route.tenant, adapter_digest, submit.sampling.cache_salt)
        self._block_hashes: list[BlockHash] = []

        # The state within a group, which every admission sets anew.
        self.id = -1
        self.admitted_len = 0
        self.adapter_index: int | None = None  # The adapter's slot.
        self.block_table: list[int] = []
        self.window_block_table: list[int] = []  # The blocks that it holds for sliding-window layers.
        self.first_window_block = 0  # The blocks of the sequence that lie before those.
        self.resumable_window_blocks: tuple[range, ...] = ()  # The windows that are worth keeping once they slide out.
        # This counts the steps in flight and all their lookahead, so it may exceed len(token_ids).
        self.num_computed_tokens = 0
        self.num_hashed_blocks = 0  # Leading blocks of the block table that were given to the prefix cache.
        self.cacheable = False  # Whether other sequences may reuse what this one computes.
        self.state_slot = 0
        self.snapshot_positions: list[int] = []  # Positions ahead at which a prefill chunk must end, for a snapshot.
        self.prompt_logprobs: list[Logprobs] = []
        # Inside a block and short of max_len, a decode needs no decision. That is 15 of 16 rows of a step.
        self.fast_schedule_until = 0  # While fewer tokens are computed, a step just takes the next position.
        self.fast_append_until = 0  # While the sequence is shorter, a result just appends its token.

    @property
    def is_isolated(self) -> bool:
        """Whether the sequence may be what crashes workers, and so runs in steps of its own."""
        return self.crash_count >= ISOLATE_AFTER_CRASHES

    @property
    def is_decoding(self) -> bool:
        """Whether the group that runs the sequence has given it a token."""
        return len(self.token_ids) > self.admitted_len

    @property
    def echoes_prompt(self) -> bool:
        """Whether the prompt has yet to go back to the client, with the first token."""
        return self.sampling.echo and len(self.token_ids) == self.num_prompt_tokens

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.echoes_prompt and self.sampling.logprobs is not None

    @property
    def required_len(self) -> int:
        """The length that a group must be able to hold. An open-ended sequence moves on when it outgrows it."""
        if self.is_open_ended:
            return max(len(self.token_ids) + 1, self.num_prompt_tokens + self.sampling.min_tokens)
        return self.max_len

    @property
    def num_blocks(self) -> int:
        """The KV blocks that the known tokens take."""
        return num_blocks_for(len(self.token_ids))

    @property
    def num_unscheduled_tokens(self) -> int:
        """Known tokens that no step has been sent for. Only a prefill has more than one."""
        return max(0, len(self.token_ids) - self.num_computed_tokens)

    @property
    def window_table_end(self) -> int:
        """The first position that has no block for the sliding-window layers."""
        return (self.first_window_block + len(self.window_block_table)) * BLOCK_SIZE

    def num_bytes(self) -> int:
        """The memory that the sequence holds while it waits."""
        return self._num_parameter_bytes + BYTES_PER_TOKEN * len(self.token_ids)

    def block_hashes(self, num_tokens: int, first_block: int = 0) -> list[BlockHash]:
        """The hashes of the full blocks within the first `num_tokens` tokens, from `first_block` on."""
        num_blocks = num_tokens // BLOCK_SIZE
        if len(self._block_hashes) < num_blocks:
            extend_block_hashes(self._block_hashes, self.root_hash, self.token_ids, num_blocks, self._image_salts)
        return self._block_hashes[first_block:num_blocks]

    def reusable_hashes(self) -> list[BlockHash]:
        """The hashes of the blocks that the sequence could take from a cache."""
        if self.is_embedding or self.wants_prompt_logprobs:
            return []
        # A cache holds no logits, so the last token is always computed.
        return self.block_hashes(len(self.token_ids) - 1)

    def fast_path_end(self, num_tokens: int, max_seq_len: int) -> int:
        """The first length from `num_tokens` on at which a block is full or the sequence is about to end."""
        return min(num_blocks_for(num_tokens) * BLOCK_SIZE, self.max_len - 1, max_seq_len - 1)

    def image_around(self, position: int) -> PromptImage | None:
        """The image that a chunk would cut in two if it ended at this position."""
        return next((image for image in self.images if image.start < position < image.end), None)

    def to_new_sequence(self, image_ids: list[int]) -> NewSequence:
        """What a worker must know of a sequence that has just been admitted."""
        return NewSequence(
            sequence_id=self.id,
            token_ids=self.token_ids,
            num_prompt_tokens=self.num_prompt_tokens,
            num_computed_tokens=self.num_computed_tokens,
            block_table=self.block_table,
            first_window_block=self.first_window_block,
            window_block_table=list(self.window_block_table),
            sampling=self.sampling,
            stop_token_ids=self.stop_token_ids,
            bad_word_token_ids=self.bad_word_token_ids,
            grammar=self.grammar,
            wants_prompt_logprobs=self.wants_prompt_logprobs,
            adapter_index=self.adapter_index,
            images=self.images,
            image_ids=image_ids,
            dimensions=self.dimensions,
            num_instruction_tokens=self.num_instruction_tokens,
            num_second_segment_tokens=self.num_second_segment_tokens,
            state_slot=self.state_slot,
        )

    def start_output(self) -> StartOutput:
        """The message that a detokenizer needs ahead of the attempt's first token."""
        self.output_started = True
        prompt_logprobs = self.prompt_logprobs
        self.prompt_logprobs = []
        return StartOutput(
            route=self.route,
            output_token_ids=self.token_ids[self.num_prompt_tokens :],
            sampling=self.sampling,
            num_cached_tokens=self.num_cached_tokens or 0,
            parser_config=self.parser_config,
            echo_token_ids=self.token_ids if self.echoes_prompt else [],
            prompt_logprobs=prompt_logprobs,
        )


def _without_structured_outputs(sampling: SamplingParams) -> SamplingParams:
    """The tokenizer has made a grammar of them. A parsed schema would take many times its size in memory."""
    if sampling.structured_outputs is None:
        return sampling
    return sampling.model_copy(update={"structured_outputs": None})


def _num_parameter_bytes(submit: Submit) -> int:
    """The memory of everything in a sequence but its tokens."""
    sampling = submit.sampling
    strings = [*sampling.stop, *sampling.bad_words, sampling.cache_salt or "", submit.grammar or ""]
    for tool_name, parameter_types in submit.parser_config.tools.items():
        strings += [tool_name, *parameter_types]
    num_entries = len(strings) + len(sampling.logit_bias) + len(sampling.stop_token_ids) + len(submit.stop_token_ids)
    num_entries += sum(map(len, submit.bad_word_token_ids))
    num_characters = sum(map(len, strings))
    return BYTES_PER_SEQUENCE + BYTES_PER_ENTRY * num_entries + BYTES_PER_CHARACTER * num_characters


def _max_len(submit: Submit, model: ModelInfo) -> int:
    max_tokens = submit.sampling.max_tokens
    if max_tokens is None:
        return model.max_total_tokens
    # With max_tokens=0 one token is still sampled, and the gateway drops it.
    return min(len(submit.prompt_token_ids) + max(1, max_tokens), model.max_total_tokens)
