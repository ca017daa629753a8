"""The running sequences. Each has a slot: a row of tokens and a block table, both on the device.

A sampled token goes straight into its row there, so the next step can start before the host has seen it.
"""

from dataclasses import dataclass

import numpy as np
import torch

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.steps import BLOCK_SIZE, NewSequence, Step
from tokenbus_worker.backends.batch import Ints, pack_batch
from tokenbus_worker.batching.grammar_state import GrammarState
from tokenbus_worker.devices.interface import Device


@dataclass
class Sequence:
    id: int
    slot: int
    prompt_length: int
    blocks: int  # in its table
    sampling: SamplingParams
    scores_prompt: bool
    stop_tokens: frozenset[int]
    stopped: bool = False
    grammar: GrammarState | None = None


class SlotTable:
    def __init__(self, device: Device, count: int, length: int) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.padding_slot = count  # a further slot, for the rows that pad a batch
        self.computed = np.zeros(count + 1, np.int64)
        self.given = np.zeros(count + 1, np.int64)  # the tokens that it joined with; only later ones are sampled
        self.adapters, self.states = np.full(count + 1, -1), np.zeros(count + 1, np.int64)
        self._device, self._free = device, list(reversed(range(count)))
        self._table_start = -(-length // BLOCK_SIZE) * BLOCK_SIZE
        self._stride = self._table_start + -(-length // BLOCK_SIZE**2) * BLOCK_SIZE
        memory = device.zeros((count + 1, self._stride), torch.int32)
        self.tokens, self.tables = memory[:, : self._table_start], memory[:, self._table_start :]
        self._flat = memory.view(-1)

    def clear(self) -> None:
        self._free += [self.sequences.pop(each).slot for each in list(self.sequences)]

    def apply(self, step: Step) -> list[Sequence]:
        """Take in a step's changes, with one copy to the device. Returns the sequences that have joined."""
        self._free += [self.sequences.pop(each).slot for each in step.removed_ids]
        joined = [self._add_sequence(join) for join in step.new_sequences]
        changes = []  # of [place in the memory, value]
        for join, sequence in zip(step.new_sequences, joined, strict=True):
            for start, values in ((0, join.token_ids), (self._table_start, join.block_table)):
                changes.append(np.array([np.arange(len(values)) + sequence.slot * self._stride + start, values]))
        places = []
        for sequence in map(self.sequences.__getitem__, step.new_block_owners):
            places.append(sequence.slot * self._stride + self._table_start + sequence.blocks)
            sequence.blocks += 1
        if places:
            changes.append(np.array([places, step.new_blocks]))
        if changes:
            uploaded = self._device.upload(np.concatenate(changes, axis=1))
            self._flat.index_copy_(0, uploaded[0], uploaded[1].int())
        return joined

    def write(self, slots: Ints, positions: Ints, tokens: torch.Tensor) -> None:
        self._flat.index_copy_(0, self._device.upload(slots * self._stride + positions), tokens)

    def build_batch(self, slots: Ints, computed: Ints, counts: Ints) -> torch.Tensor:
        return self._device.upload(pack_batch(slots, computed, counts, self.adapters[slots], self.states[slots]))

    def _add_sequence(self, join: NewSequence) -> Sequence:
        slot = self._free.pop()
        self.computed[slot], self.given[slot] = join.num_computed_tokens, len(join.token_ids)
        self.adapters[slot], self.states[slot] = (
            -1 if join.adapter_index is None else join.adapter_index,
            join.state_slot,
        )
        stops = frozenset(join.stop_token_ids)
        sequence = Sequence(
            join.sequence_id,
            slot,
            join.num_prompt_tokens,
            len(join.block_table),
            join.sampling,
            join.wants_prompt_logprobs,
            stops,
        )
        self.sequences[join.sequence_id] = sequence
        return sequence
