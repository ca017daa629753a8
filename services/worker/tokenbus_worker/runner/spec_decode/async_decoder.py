"""Speculative decoding on an asynchronous device, which launches a step without the result of the step before.

The host lays a step out as if the previous step's drafts had all been accepted. The device counts the rejected tokens,
and moves the positions back by those counts. The host reads the counts one step later, whether or not they were ready
sooner, so all ranks choose the same draft lengths.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.batching.slots import RejectedTokens, slots_of
from tokenbus_worker.runner.in_flight import NO_DRAFTS, Drafts, InFlightStep
from tokenbus_worker.runner.spec_decode.draft_length import DraftLength
from tokenbus_worker.runner.spec_decode.drafter import DeviceDrafter, split_token_budget
from tokenbus_worker.runner.spec_decode.interface import BaseSpecDecoder


@dataclass(frozen=True)
class _DeviceDrafts:
    """One step's drafts. In the tensors, a draft is a row, which repeats its last entry up to the longest's length."""

    slots: Ints
    lens: Ints
    indices: Tensor  # of the draft tokens in the slot table
    token_ids: Tensor


class AsyncSpecDecoder(BaseSpecDecoder[DeviceDrafter]):
    """Call `before_sampling` as well, between a step's forward pass and its sampler."""

    def clear(self) -> None:
        super().clear()
        self._lengths: dict[int, DraftLength] = {}  # by sequence id
        self._proposed: _DeviceDrafts | None = None  # of the step that is being launched

    def update(self, step: Step) -> None:
        """Read the step before the last, which is done, since the scheduler keeps two in flight at most."""
        if len(self._unread_steps) > 1:
            self._read_result(self._unread_steps.popleft())
        for sequence_id in step.removed_ids:
            del self._lengths[sequence_id]
        for new in step.new_sequences:
            self._lengths[new.sequence_id] = DraftLength()

    def propose(self, step: Step) -> Drafts:
        """Queue the work that writes draft tokens into the sequences' slots."""
        draft_lens = self._choose_lengths(step)
        if not draft_lens:
            return NO_DRAFTS
        sequences = [self._slot_table.sequences[sequence_id] for sequence_id in draft_lens]
        slots = slots_of(sequences)
        context_lens = np.array([sequence.num_computed_tokens + 1 for sequence in sequences])
        lens = np.array(list(draft_lens.values()))
        self._drafter.write_drafts(slots, context_lens, lens)

        width = int(lens.max())
        positions = context_lens[:, None] + np.minimum(np.arange(width), lens[:, None] - 1)
        indices = self._slot_table.token_indices(slots.repeat(width), positions.ravel())
        token_ids = self._slot_table.read_token_ids(indices)
        self._proposed = _DeviceDrafts(slots, lens, indices.view(-1, width), token_ids.view(-1, width))
        download = self._device.download(token_ids)

        def wait_token_ids() -> list[list[int]]:
            rows = np.reshape(download.wait(), (-1, width))
            return [row[:draft_len].tolist() for row, draft_len in zip(rows, lens, strict=True)]

        return Drafts(draft_lens, wait_token_ids)

    def before_sampling(self, in_flight: InFlightStep) -> None:
        """Logits processors take exact positions. With this forward pass queued, waiting for those leaves no gap."""
        if self._slot_table.rejected is None:
            return
        unread_draft_lens = self._unread_steps[0].drafts.lens
        if not any(sequence.has_processors and sequence.id in unread_draft_lens for sequence in in_flight.sequences):
            return
        num_rejected = self._read_result(self._unread_steps.popleft())
        self._slot_table.rejected = None
        for row, sequence in enumerate(in_flight.sequences):
            in_flight.positions[row] -= num_rejected.get(sequence.id, 0)

    def track(self, in_flight: InFlightStep) -> None:
        self._unread_steps.append(in_flight)
        self._slot_table.rejected = self._count_rejected(self._proposed) if self._proposed else None
        self._proposed = None

    def _choose_lengths(self, step: Step) -> dict[int, int]:
        """The length of every draft, by sequence id."""
        token_budget = self.max_step_tokens - sum(step.num_scheduled_tokens)
        if token_budget <= 0 or not step.num_lookahead_tokens:
            return {}
        limits = {}
        for sequence_id, num_lookahead_tokens in step.num_lookahead_tokens.items():
            if self._slot_table.sequences[sequence_id].grammar:
                limits[sequence_id] = 0  # The bitmask after a draft token would need that token on the host.
            else:
                limits[sequence_id] = self._lengths[sequence_id].take(min(num_lookahead_tokens, self._max_draft_tokens))
        draft_lens = split_token_budget(list(limits.values()), token_budget)
        return {sequence_id: length for sequence_id, length in zip(limits, draft_lens, strict=True) if length}

    def _count_rejected(self, drafts: _DeviceDrafts) -> RejectedTokens:
        """The sampler has written over every draft token, so a token is rejected from the first one that changed."""
        slots, lens = self._device.upload(np.array([drafts.slots, drafts.lens]))
        is_unchanged = self._slot_table.read_token_ids(drafts.indices) == drafts.token_ids
        num_accepted = is_unchanged.cumprod(dim=1).sum(dim=1)  # A whole draft's repeated entries are counted too.
        num_rejected = (lens - num_accepted).clamp_(min=0)
        counts = lens.new_zeros(self._slot_table.num_slots + 1, dtype=torch.int32)
        return RejectedTokens(counts.index_copy_(0, slots, num_rejected.int()), max_count=int(drafts.lens.max()))

    def _read_result(self, in_flight: InFlightStep) -> dict[int, int]:
        """Take the step's rejected tokens back on the host. Returns their numbers by sequence id."""
        num_rejected = {}
        for sequence_id, draft_len in in_flight.drafts.lens.items():
            if sequence := self._slot_table.sequences.get(sequence_id):
                num_accepted = in_flight.num_accepted_draft_tokens[sequence_id]
                self._lengths[sequence_id].adapt(num_drafted=draft_len, num_accepted=num_accepted)
                num_rejected[sequence_id] = draft_len - num_accepted
                sequence.num_computed_tokens -= num_rejected[sequence_id]
        return num_rejected
