"""The running sequences. Each has a slot: a row of tokens and a block table, both on the device.

A sampled token goes straight into its row there, so the next step can start before the host has seen it.
"""

from dataclasses import dataclass

import numpy as np
import torch

from tokenbus_common.protocol.request import Sampling
from tokenbus_common.protocol.steps import BLOCK_TOKENS, Join, Step
from tokenbus_worker.backends.batch import Ints, pack
from tokenbus_worker.batching.grammar_state import Guide
from tokenbus_worker.devices.interface import Device


@dataclass
class Sequence:
    id: int
    slot: int
    prompt_length: int
    blocks: int  # in its table
    sampling: Sampling
    scores_prompt: bool
    stop_tokens: frozenset[int]
    stopped: bool = False
    grammar: Guide | None = None


class Slots:
    def __init__(self, device: Device, count: int, length: int) -> None:
        self.sequences: dict[int, Sequence] = {}
        self.spare = count  # a further slot, for the rows that pad a batch
        self.computed = np.zeros(count + 1, np.int64)
        self.given = np.zeros(count + 1, np.int64)  # the tokens that it joined with; only later ones are sampled
        self.adapters, self.states = np.full(count + 1, -1), np.zeros(count + 1, np.int64)
        self._device, self._free = device, list(reversed(range(count)))
        self._table_start = -(-length // BLOCK_TOKENS) * BLOCK_TOKENS
        self._stride = self._table_start + -(-length // BLOCK_TOKENS**2) * BLOCK_TOKENS
        memory = device.zeros((count + 1, self._stride), torch.int32)
        self.tokens, self.tables = memory[:, : self._table_start], memory[:, self._table_start :]
        self._flat = memory.view(-1)

    def clear(self) -> None:
        self._free += [self.sequences.pop(each).slot for each in list(self.sequences)]

    def apply(self, step: Step) -> list[Sequence]:
        """Take in a step's changes, with one copy to the device. Returns the sequences that have joined."""
        self._free += [self.sequences.pop(each).slot for each in step.leaves]
        joined = [self._seat(join) for join in step.joins]
        changes = []  # of [place in the memory, value]
        for join, sequence in zip(step.joins, joined, strict=True):
            for start, values in ((0, join.tokens), (self._table_start, join.blocks)):
                changes.append(np.array([np.arange(len(values)) + sequence.slot * self._stride + start, values]))
        places = []
        for sequence in map(self.sequences.__getitem__, step.grown):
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

    def pack(self, slots: Ints, computed: Ints, counts: Ints) -> torch.Tensor:
        return self._device.upload(pack(slots, computed, counts, self.adapters[slots], self.states[slots]))

    def _seat(self, join: Join) -> Sequence:
        slot = self._free.pop()
        self.computed[slot], self.given[slot] = join.computed, len(join.tokens)
        self.adapters[slot], self.states[slot] = -1 if join.adapter is None else join.adapter, join.state
        stops = frozenset(join.stop_tokens)
        sequence = Sequence(
            join.sequence, slot, join.prompt_length, len(join.blocks), join.sampling, join.score_prompt, stops
        )
        self.sequences[join.sequence] = sequence
        return sequence
