"""Graphs that hold a whole decode step on a CPU: the forward pass, the logits and sampling.

The weights flush the CPU's caches, so each call into torch or numpy between two steps runs cold and takes tens of
microseconds. These graphs keep their inputs while the batch stays the same, and a step changes the rest through
memoryviews.
"""

from typing import cast

import numpy as np
import torch

from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.batching.slots import Sequence, SlotTable, slots_of
from tokenbus_worker.models.interface import Model
from tokenbus_worker.sampling.tensors import NUM_COLUMNS, UNIFORM_COLUMN, SamplingTensors


class _SamplingGraph:
    """The graph for one number of rows. Its attributes are views of the tensors that a replay reads and writes."""

    def __init__(
        self, backend: CpuBackend, slot_table: SlotTable, model: Model, num_rows: int, applies_lora: bool
    ) -> None:
        slots = np.full(num_rows, slot_table.padding_slot)
        packed_batch = slot_table.build_batch(slots, np.zeros_like(slots), np.ones_like(slots))
        batch = slot_table.unpack_batch(packed_batch, num_tokens=num_rows, num_seqs=num_rows, applies_lora=applies_lora)
        params = torch.zeros(num_rows, NUM_COLUMNS, dtype=torch.float32)
        self.replay, token_ids = backend.capture_sampling(lambda: model.logits(model(batch)), params)
        self.token_ids = token_ids.numpy().data
        self.packed_batch = packed_batch.numpy()
        self.positions = batch.positions.numpy().data
        self.params = params.numpy()
        self.uniforms = cast("memoryview[float]", self.params[:, UNIFORM_COLUMN].data)
        self.sequences: list[Sequence] = []  # by row: those that `packed_batch` and `params` were last filled for


class SamplingGraphs:
    """Captures a graph for each number of rows on its first use."""

    def __init__(
        self, backend: CpuBackend, slot_table: SlotTable, model: Model, sampling_tensors: SamplingTensors
    ) -> None:
        self._backend = backend
        self._slot_table = slot_table
        self._model = model
        self._sampling_tensors = sampling_tensors
        self._slot_token_ids = slot_table.token_ids.numpy().data
        self._graphs: dict[tuple[int, bool], _SamplingGraph] = {}  # by the number of rows, and whether LoRA is applied

    def decode(self, sequences: list[Sequence], positions: list[int]) -> list[int]:
        """Sample the tokens at these positions, and write them to their slots. Each argument is by row.

        No sequence may need its logits.
        """
        key = (len(sequences), bool(self._slot_table.ids_with_adapter))
        if key not in self._graphs:
            self._graphs[key] = _SamplingGraph(self._backend, self._slot_table, self._model, *key)
        graph = self._graphs[key]

        if graph.sequences != sequences:
            slots = slots_of(sequences)
            graph.packed_batch[:] = self._slot_table.pack_batch(slots, np.zeros_like(slots), np.ones_like(slots))
            graph.params[:] = self._sampling_tensors.gather(slots, np.array(positions))
            graph.sequences = sequences
        for row, (sequence, position) in enumerate(zip(sequences, positions, strict=True)):
            graph.positions[row] = position - 1
            graph.uniforms[row] = self._sampling_tensors.uniform(sequence.slot, position)

        graph.replay()
        token_ids = graph.token_ids.tolist()
        for sequence, position, token_id in zip(sequences, positions, token_ids, strict=True):
            self._slot_token_ids[sequence.slot, position] = token_id
        return token_ids
