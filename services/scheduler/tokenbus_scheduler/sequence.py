"""What the scheduler knows of one attempt at a request."""

import functools
import json
import struct
import sys
from hashlib import blake2b

from tokenbus_common.model.info import ModelCard
from tokenbus_common.protocol.output import Open
from tokenbus_common.protocol.records import Score
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.protocol.steps import BLOCK_TOKENS, Join
from tokenbus_common.tracing import Span

ALONE_FROM = 2  # strikes. The first is free, since most workers die of other causes than a request.
ENDED_AT = 4
_pack_block = struct.Struct(f"{BLOCK_TOKENS}i").pack
_HASHER = blake2b(digest_size=20)  # copying it is faster than making one


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@functools.lru_cache(1024)
def _first_key(tenant: str, adapter_digest: str | None) -> bytes:
    return blake2b(json.dumps([tenant, adapter_digest]).encode()).digest()


class Sequence:
    # Past 30 attributes, instances stop sharing their dictionaries' keys, and every step pays for that.
    __slots__ = (
        "_keys", "_owner", "accepted", "adapter", "arithmetic", "attempt", "cached_tokens", "coasts_until", "computed",
        "cuts", "detokenizer", "drafted", "embeds", "grammar", "id", "limit", "named", "offers", "opened", "patience",
        "pending_cost", "prompt_length", "prompt_scores", "queued", "quiet_until", "reading", "reply_snapshot", "route",
        "sampling", "span", "state", "stop_tokens", "strikes", "table", "tokens", "turn",
    )  # fmt: skip

    def __init__(self, submit: Submit, arrival: int, model: ModelCard, now: float) -> None:
        self.route, self.sampling, self.patience = submit.route, submit.sampling, submit.patience
        self.stop_tokens, self.grammar, self.reading = submit.stop_tokens, submit.grammar, submit.reading
        self.attempt, self.detokenizer = submit.route.attempt, sys.intern(submit.route.detokenizer)
        self.turn = submit.sampling.priority, arrival  # its place in the queue
        self.queued = now
        self.span = Span("queue", submit.route.traceparent)
        self.embeds = model.embeds  # its tokens all see each other, so they are computed in one step and never cached
        self.adapter = submit.adapter
        self.tokens = submit.prompt + submit.output
        self.prompt_length = len(submit.prompt)
        wanted = submit.sampling.max_tokens  # if that is 0, the gateway drops the one token
        self.limit = model.max_total_tokens if wanted is None else self.prompt_length + max(1, wanted)  # its end
        self.cached_tokens: int | None = None  # of its prompt, when it first joined a group
        self.opened = False  # its detokenizer knows it
        self.strikes = 0  # steps with it that were lost since its last token
        self.arithmetic: str | None = None  # of the group that gave its last token
        self.drafted = self.accepted = 0
        self.reply_snapshot: bytes | None = None  # the key of the one snapshot that is kept of its reply
        self._owner = submit.route.tenant, None if submit.adapter is None else model.adapters[submit.adapter].digest
        self._keys: list[bytes] = []

        # Its place in a group; each join sets these anew.
        self.id = -1
        self.table: list[int] = []
        self.computed = 0  # tokens in steps that were sent, with all their drafts, so maybe more than it has yet
        # Within a block, and short of its end, a stream needs no decision. That is 15 of 16 rows of a step.
        self.coasts_until = 0  # while fewer are computed, a step just takes the next position
        self.quiet_until = 0  # while it is shorter, a result just adds a token
        self.named = 0  # blocks of the table that were offered to the cache
        self.offers = False  # others may reuse what it computes
        self.state = 0  # its place in the state cache
        self.cuts: list[int] = []  # the positions ahead at which a chunk must end, for a snapshot
        self.prompt_scores: list[Score] = []
        self.pending_cost = (0, 0)  # the blocks and tokens that its group expects it to take on joining

    @property
    def suspect(self) -> bool:
        return self.strikes >= ALONE_FROM

    @property
    def echoes(self) -> bool:
        """The prompt goes back with the first token."""
        return self.sampling.echo and len(self.tokens) == self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.echoes and self.sampling.logprobs is not None

    @property
    def need(self) -> int:
        """The length that a group must be able to hold. With no max_tokens, it moves on when it outgrows a group."""
        return len(self.tokens) + 1 if self.sampling.max_tokens is None else self.limit

    @property
    def unsent(self) -> int:
        return max(0, len(self.tokens) - self.computed)

    def join(self) -> Join:
        return Join(
            sequence=self.id,
            tokens=self.tokens,
            prompt_length=self.prompt_length,
            computed=self.computed,
            blocks=self.table,
            sampling=self.sampling,
            stop_tokens=self.stop_tokens,
            grammar=self.grammar,
            score_prompt=self.scores_prompt,
            adapter=self.adapter,
            state=self.state,
        )

    def open(self) -> Open:
        self.opened, scores, self.prompt_scores = True, self.prompt_scores, []
        return Open(
            route=self.route,
            output=self.tokens[self.prompt_length :],
            sampling=self.sampling,
            cached_tokens=self.cached_tokens or 0,
            reading=self.reading,
            echo=self.tokens if self.echoes else [],
            prompt_scores=scores,
        )

    def keys(self, tokens: int, first: int = 0) -> list[bytes]:
        """A key for each full block of that many tokens. It covers all tokens so far, tenant and adapter."""
        keys, count = self._keys, tokens // BLOCK_TOKENS
        if len(keys) < count:
            key = keys[-1] if keys else _first_key(*self._owner)
            for start in range(len(keys) * BLOCK_TOKENS, count * BLOCK_TOKENS, BLOCK_TOKENS):
                hasher = _HASHER.copy()
                hasher.update(key + _pack_block(*self.tokens[start : start + BLOCK_TOKENS]))
                keys.append(key := hasher.digest())
        return keys[first:count]
