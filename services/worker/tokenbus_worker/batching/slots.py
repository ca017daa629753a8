"""The running sequences, and the batches that are built from them.

Every running sequence has a slot: a row of token ids and a block table, both on the device. A sampled token is written
straight into its slot, so the next step can start before the host has seen the token.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence, Step
from tokenbus_worker.arithmetic import cdiv, round_up
from tokenbus_worker.backends.batch import NO_ADAPTER, Batch, Ints, pack_batch
from tokenbus_worker.batching.grammar_state import GrammarState
from tokenbus_worker.devices.interface import Device


@dataclass(eq=False)
class Sequence:
    """What the host knows of a running sequence."""

    id: int
    slot: int
    num_prompt_tokens: int
    num_initial_tokens: int  # the prompt and any earlier output; only the positions after those are sampled
    num_computed_tokens: int
    sampling: SamplingParams
    wants_prompt_logprobs: bool
    stop_token_ids: frozenset[int]
    bad_word_token_ids: list[list[int]]
    initial_blocks: list[int] = field(default_factory=list)  # the block table with which it was admitted
    has_processors: bool = False  # whether any logits processor applies
    needs_logits: bool = False  # for a logits processor or for logprobs
    stopped: bool = False
    grammar: GrammarState | None = None


@dataclass(frozen=True)
class RejectedTokens:
    """How many of its draft tokens each slot lost in the previous step, which only the device knows so far."""

    counts: Tensor  # by slot, in int32
    max_count: int

    def of(self, slots: Tensor) -> Tensor:
        return self.counts.index_select(0, slots)


class SlotTable:
    """A slot for every sequence that may run at once. The arrays and tensors are indexed by slot.

    While `rejected` is set, the host's positions are too high by its counts. The methods subtract those on the device.
    """

    def __init__(self, device: Device, num_slots: int, max_seq_len: int) -> None:
        self._device = device
        self._free_slots = list(reversed(range(num_slots)))
        self.sequences: dict[int, Sequence] = {}  # by sequence id
        self.ids_with_adapter: set[int] = set()  # of those sequences
        self.rejected: RejectedTokens | None = None
        self.num_slots = num_slots
        self.padding_slot = num_slots  # one extra slot, for the rows that pad a batch to the size of a graph

        num_rows = num_slots + 1
        self.adapter_indices = np.full(num_rows, NO_ADAPTER)
        self.state_slots = np.zeros(num_rows, np.int64)
        self.rope_offsets = np.zeros(num_rows, np.int64)

        # A row is [token ids | block table | window block table], so that one copy can update all.
        self._block_table_offset = round_up(max_seq_len, BLOCK_SIZE)
        max_num_blocks = cdiv(max_seq_len, BLOCK_SIZE)
        self._window_table_offset = self._block_table_offset + round_up(max_num_blocks, BLOCK_SIZE)
        self._row_stride = self._window_table_offset + round_up(max_num_blocks, BLOCK_SIZE)
        table = device.zeros((num_rows, self._row_stride), torch.int32)
        self.token_ids = table[:, : self._block_table_offset]
        self.block_tables = table[:, self._block_table_offset : self._window_table_offset]
        self.window_block_tables = table[:, self._window_table_offset :]
        self._flat_table = table.view(-1)
        # By slot: the index into the flat table at which each kind of block table takes its next block.
        self._block_table_ends = [0] * num_slots
        self._window_table_ends = [0] * num_slots

    def clear(self) -> None:
        self._free_slots += [sequence.slot for sequence in self.sequences.values()]
        self.sequences.clear()
        self.ids_with_adapter.clear()
        self.rejected = None

    def update(self, step: Step) -> list[Sequence]:
        """Remove, add and extend sequences as the step says. Returns the added sequences, in the step's order."""
        for sequence_id in step.removed_ids:
            self._free_slots.append(self.sequences.pop(sequence_id).slot)
            self.ids_with_adapter.discard(sequence_id)
        added = [self._add_sequence(new) for new in step.new_sequences]
        if self.rejected and added:  # A slot's count may be that of the sequence which has just left it.
            self.rejected.counts.index_fill_(0, self._device.upload(slots_of(added)), 0)

        writes = []  # arrays of [2, n]: indices into the flat table, and the values for those indices
        for new, sequence in zip(step.new_sequences, added, strict=True):
            row_start = sequence.slot * self._row_stride
            writes.append(_consecutive_writes(row_start, new.token_ids))
            blocks_start = row_start + self._block_table_offset
            writes.append(_consecutive_writes(blocks_start, new.block_table))
            self._block_table_ends[sequence.slot] = blocks_start + len(new.block_table)
            window_start = row_start + self._window_table_offset + new.first_window_block
            if new.window_block_table:
                writes.append(_consecutive_writes(window_start, new.window_block_table))
            self._window_table_ends[sequence.slot] = window_start + len(new.window_block_table)
        if step.new_block_owners:
            writes.append(self._append_blocks(self._block_table_ends, step.new_block_owners, step.new_blocks))
        if step.new_window_block_owners:
            owners = step.new_window_block_owners
            writes.append(self._append_blocks(self._window_table_ends, owners, step.new_window_blocks))
        if writes:
            uploaded = self._device.upload(np.concatenate(writes, axis=1))
            self._flat_table.index_copy_(0, uploaded[0], uploaded[1].int())
        return added

    def token_indices(self, slots: Ints, positions: Ints) -> Tensor:
        """Where the tokens at these positions of these slots are, for `read_token_ids`."""
        indices = slots * self._row_stride + positions
        if self.rejected is None:
            return self._device.upload(indices)
        device_slots, device_indices = self._device.upload(np.array([slots, indices]))
        return torch.sub(device_indices, self.rejected.of(device_slots))

    def read_token_ids(self, indices: Tensor) -> Tensor:
        return self._flat_table[indices]

    def write_token_ids(self, slots: Ints, positions: Ints, token_ids: Tensor) -> None:
        self._flat_table.index_copy_(0, self.token_indices(slots, positions), token_ids)

    def build_batch(self, slots: Ints, num_computed_tokens: Ints, query_lens: Ints) -> Tensor:
        """The packed batch that computes the next `query_lens` tokens of these slots. See `unpack_batch`."""
        packed_batch = self._device.upload(self.pack_batch(slots, num_computed_tokens, query_lens))
        if self.rejected:
            batch = self.unpack_batch(packed_batch, num_tokens=int(query_lens.sum()), num_seqs=len(slots))
            batch.positions.sub_(self.rejected.of(batch.slots))
        return packed_batch

    def pack_batch(self, slots: Ints, num_computed_tokens: Ints, query_lens: Ints) -> Ints:
        """As `build_batch`, on the host, and so without regard to `rejected`."""
        by_slot = self.adapter_indices[slots], self.state_slots[slots], self.rope_offsets[slots]
        return pack_batch(slots, num_computed_tokens, query_lens, *by_slot)

    def unpack_batch(
        self,
        packed_batch: Tensor,
        num_tokens: int,
        num_seqs: int,
        has_empty_seqs: bool = False,
        applies_lora: bool = True,
    ) -> Batch:
        tables = self.token_ids, self.block_tables, self.window_block_tables
        return Batch.from_packed(packed_batch, num_tokens, num_seqs, *tables, has_empty_seqs, applies_lora)

    def _add_sequence(self, new: NewSequence) -> Sequence:
        slot = self._free_slots.pop()
        self.adapter_indices[slot] = NO_ADAPTER if new.adapter_index is None else new.adapter_index
        if new.adapter_index is not None:
            self.ids_with_adapter.add(new.sequence_id)
        self.state_slots[slot] = new.state_slot
        self.rope_offsets[slot] = 0
        sequence = Sequence(
            id=new.sequence_id,
            slot=slot,
            num_prompt_tokens=new.num_prompt_tokens,
            num_initial_tokens=len(new.token_ids),
            num_computed_tokens=new.num_computed_tokens,
            sampling=new.sampling,
            wants_prompt_logprobs=new.wants_prompt_logprobs,
            stop_token_ids=frozenset(new.stop_token_ids),
            bad_word_token_ids=new.bad_word_token_ids,
            initial_blocks=new.block_table,
        )
        self.sequences[sequence.id] = sequence
        return sequence

    def _append_blocks(self, table_ends: list[int], sequence_ids: list[int], blocks: list[int]) -> Ints:
        """The writes that append each block to its sequence's table. Moves those tables' ends on."""
        indices = []
        for sequence_id in sequence_ids:
            slot = self.sequences[sequence_id].slot
            indices.append(table_ends[slot])
            table_ends[slot] += 1
        return np.array([indices, blocks])


def slots_of(sequences: list[Sequence]) -> Ints:
    return np.array([sequence.slot for sequence in sequences])


def _consecutive_writes(start: int, values: list[int]) -> Ints:
    return np.array([np.arange(start, start + len(values)), values])
