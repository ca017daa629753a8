"""What the scheduler knows of one attempt at a request."""

import functools
import json
import struct
import sys
from hashlib import blake2b

from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.output import StartOutput
from tokenbus_common.protocol.records import Logprobs
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence
from tokenbus_common.tracing import Span

ISOLATE_AFTER_CRASHES = 2  # strikes. The first is free, since most workers die of other causes than a request.
FAIL_AFTER_CRASHES = 4
_pack_block = struct.Struct(f"{BLOCK_SIZE}i").pack
_HASHER = blake2b(digest_size=20)  # copying it is faster than making one


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@functools.lru_cache(1024)
def _first_key(tenant: str, adapter_digest: str | None) -> bytes:
    return blake2b(json.dumps([tenant, adapter_digest]).encode()).digest()


class Sequence:
    # Past 30 attributes, instances stop sharing their dictionaries' keys, and every step pays for that.
    __slots__ = (
        "_keys",
        "_owner",
        "accepted",
        "adapter",
        "attempt",
        "block_table",
        "cacheable",
        "cached_tokens",
        "crash_count",
        "detokenizer",
        "drafted",
        "embeds",
        "fast_append_until",
        "fast_schedule_until",
        "grammar",
        "id",
        "max_len",
        "num_computed_tokens",
        "num_hashed_blocks",
        "numerics_id",
        "output_started",
        "pending_cost",
        "prompt_length",
        "prompt_scores",
        "queue_key",
        "queued",
        "reading",
        "recovery_timeout",
        "reply_snapshot",
        "route",
        "sampling",
        "snapshot_positions",
        "span",
        "state",
        "stop_tokens",
        "tokens",
    )

    def __init__(self, submit: Submit, arrival: int, model: ModelInfo, now: float) -> None:
        self.route, self.sampling, self.recovery_timeout = submit.route, submit.sampling, submit.recovery_timeout
        self.stop_tokens, self.grammar, self.reading = submit.stop_token_ids, submit.grammar, submit.parser_config
        self.attempt, self.detokenizer = submit.route.attempt, sys.intern(submit.route.detokenizer)
        self.queue_key = submit.sampling.priority, arrival  # its place in the queue
        self.queued = now
        self.span = Span("queue", submit.route.traceparent)
        self.embeds = (
            model.is_embedding_model
        )  # its tokens all see each other, so they are computed in one step and never cached
        self.adapter = submit.adapter_index
        self.tokens = submit.prompt_token_ids + submit.output_token_ids
        self.prompt_length = len(submit.prompt_token_ids)
        wanted = submit.sampling.max_tokens  # if that is 0, the gateway drops the one token
        self.max_len = model.max_total_tokens if wanted is None else self.prompt_length + max(1, wanted)  # its end
        self.cached_tokens: int | None = None  # of its prompt, when it first joined a group
        self.output_started = False  # its detokenizer knows it
        self.crash_count = 0  # steps with it that were lost since its last token
        self.numerics_id: str | None = None  # of the group that gave its last token
        self.drafted = self.accepted = 0
        self.reply_snapshot: bytes | None = None  # the key of the one snapshot that is kept of its reply
        self._owner = (
            submit.route.tenant,
            None if submit.adapter_index is None else model.adapters[submit.adapter_index].digest,
        )
        self._keys: list[bytes] = []

        # Its place in a group; each join sets these anew.
        self.id = -1
        self.block_table: list[int] = []
        self.num_computed_tokens = (
            0  # tokens in steps that were sent, with all their drafts, so maybe more than it has yet
        )
        # Within a block, and short of its end, a stream needs no decision. That is 15 of 16 rows of a step.
        self.fast_schedule_until = 0  # while fewer are computed, a step just takes the next position
        self.fast_append_until = 0  # while it is shorter, a result just adds a token
        self.num_hashed_blocks = 0  # blocks of the table that were offered to the cache
        self.cacheable = False  # others may reuse what it computes
        self.state = 0  # its place in the state cache
        self.snapshot_positions: list[int] = []  # the positions ahead at which a chunk must end, for a snapshot
        self.prompt_scores: list[Logprobs] = []
        self.pending_cost = (0, 0)  # the blocks and tokens that its group expects it to take on joining

    @property
    def is_isolated(self) -> bool:
        return self.crash_count >= ISOLATE_AFTER_CRASHES

    @property
    def echoes(self) -> bool:
        """The prompt goes back with the first token."""
        return self.sampling.echo and len(self.tokens) == self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.echoes and self.sampling.logprobs is not None

    @property
    def required_len(self) -> int:
        """The length that a group must be able to hold. With no max_tokens, it moves on when it outgrows a group."""
        return len(self.tokens) + 1 if self.sampling.max_tokens is None else self.max_len

    @property
    def unsent(self) -> int:
        return max(0, len(self.tokens) - self.num_computed_tokens)

    def join(self) -> NewSequence:
        return NewSequence(
            sequence_id=self.id,
            token_ids=self.tokens,
            num_prompt_tokens=self.prompt_length,
            num_computed_tokens=self.num_computed_tokens,
            block_table=self.block_table,
            sampling=self.sampling,
            stop_token_ids=self.stop_tokens,
            grammar=self.grammar,
            wants_prompt_logprobs=self.scores_prompt,
            adapter_index=self.adapter,
            state_slot=self.state,
        )

    def open(self) -> StartOutput:
        self.output_started, scores, self.prompt_scores = True, self.prompt_scores, []
        return StartOutput(
            route=self.route,
            output_token_ids=self.tokens[self.prompt_length :],
            sampling=self.sampling,
            num_cached_tokens=self.cached_tokens or 0,
            parser_config=self.reading,
            echo_token_ids=self.tokens if self.echoes else [],
            prompt_logprobs=scores,
        )

    def keys(self, tokens: int, first: int = 0) -> list[bytes]:
        """A key for each full block of that many tokens. It covers all tokens so far, tenant and adapter."""
        keys, count = self._keys, tokens // BLOCK_SIZE
        if len(keys) < count:
            key = keys[-1] if keys else _first_key(*self._owner)
            for start in range(len(keys) * BLOCK_SIZE, count * BLOCK_SIZE, BLOCK_SIZE):
                hasher = _HASHER.copy()
                hasher.update(key + _pack_block(*self.tokens[start : start + BLOCK_SIZE]))
                keys.append(key := hasher.digest())
        return keys[first:count]
