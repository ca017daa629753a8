"""A model's forward passes. Where they can, they go through a graph that was captured for that many rows, or more."""

import bisect
from functools import partial

import numpy as np
from torch import Tensor

from tokenbus_worker.backends.batch import Batch, Ints
from tokenbus_worker.backends.interface import Backend, Forward
from tokenbus_worker.batching.slots import SlotTable
from tokenbus_worker.models.interface import Model


class GraphRunner:
    def __init__(self, backend: Backend, slots: SlotTable, model: Model) -> None:
        self.model, self._backend, self._slots = model, backend, slots
        self._sizes: list[int] = []
        self._graphs: dict[int, tuple[Tensor, Forward]] = {}  # each with the packed batch that it reads

    def capture(self, sizes: list[int]) -> None:
        if self._sizes or not self.model.capturable:
            return
        for size in sorted(sizes, reverse=True):  # the smaller ones fit in the memory of the larger
            self._capture(size)
        self._sizes = sorted(sizes)

    def clear(self) -> None:
        self._sizes, self._graphs = [], {}

    def covers(self, rows: int) -> bool:
        return bool(self._sizes) and rows <= self._sizes[-1]

    def run(self, slots: Ints, computed: Ints, counts: Ints) -> Tensor:
        """The hidden state of each row, which is valid until the next run."""
        rows = int(counts.sum())
        if rows == len(slots) and self.covers(rows):
            size = self._sizes[bisect.bisect_left(self._sizes, rows)]
            fresh = (
                self._padded(slots, computed, size) if size > rows else self._slots.build_batch(slots, computed, counts)
            )
        else:
            size, fresh = rows, self._slots.build_batch(slots, computed, counts)
            if not self._sizes or rows > self._backend.max_mixed_graph_rows:
                return self.model(Batch.from_packed(fresh, rows, len(slots), self._slots.tokens, self._slots.tables))
        packed, replay = self._graphs.get(size) or self._capture(size)
        (packed if len(slots) == rows else packed[: len(fresh)]).copy_(fresh)
        return replay() if size == rows else replay()[:rows]

    def _capture(self, size: int) -> tuple[Tensor, Forward]:
        packed = self._padded(np.zeros(0, np.int64), np.zeros(0, np.int64), size).clone()
        batch = Batch.from_packed(packed, size, size, self._slots.tokens, self._slots.tables)
        self._graphs[size] = packed, self._backend.capture(partial(self.model, batch))
        return self._graphs[size]

    def _padded(self, slots: Ints, positions: Ints, size: int) -> Tensor:
        """The padding rows all compute position 0 of the spare slot, whose block and state are no sequence's."""
        columns = np.full((3, size), [[self._slots.padding_slot], [0], [1]])
        columns[0, : len(slots)], columns[1, : len(slots)] = slots, positions
        return self._slots.build_batch(*columns)
