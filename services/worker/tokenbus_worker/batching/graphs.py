"""A model's forward passes: replayed from a captured graph where one fits the batch, and eager otherwise."""

import bisect
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.backends.interface import Backend, Forward
from tokenbus_worker.batching.slots import SlotTable
from tokenbus_worker.models.interface import Model


@dataclass(frozen=True)
class _Graph:
    packed_batch: Tensor  # the static input, which every replay reads
    replay: Forward


class GraphRunner:
    """A graph's size is its number of tokens. A decode batch is padded to the next size that was captured."""

    def __init__(self, backend: Backend, slot_table: SlotTable, model: Model) -> None:
        self.model = model
        self._backend = backend
        self._slot_table = slot_table
        self._decode_sizes: list[int] = []  # in rising order; empty while graphs are off
        self._graphs: dict[int, _Graph] = {}  # by size

    def capture(self, sizes: list[int]) -> None:
        """Capture decoding at these batch sizes, unless there are graphs already."""
        if self._decode_sizes or not self.model.capturable:
            return
        for size in sorted(sizes, reverse=True):  # the smaller graphs fit in the memory of the larger
            self._capture_graph(size)
        self._decode_sizes = sorted(sizes)

    def clear(self) -> None:
        self._decode_sizes = []
        self._graphs = {}

    def has_decode_graph(self, num_tokens: int) -> bool:
        return bool(self._decode_sizes) and num_tokens <= self._decode_sizes[-1]

    def forward(self, slots: Ints, num_computed_tokens: Ints, query_lens: Ints) -> Tensor:
        """The hidden states, [num_tokens, hidden_size]. The next forward pass may overwrite them."""
        num_tokens = int(query_lens.sum())
        is_decode = num_tokens == len(slots)
        if is_decode and self.has_decode_graph(num_tokens):
            return self._replay_decode(slots, num_computed_tokens, query_lens)

        packed_batch = self._slot_table.build_batch(slots, num_computed_tokens, query_lens)
        if not self._decode_sizes or num_tokens > self._backend.max_mixed_graph_rows:
            return self.model(self._slot_table.unpack_batch(packed_batch, num_tokens=num_tokens, num_seqs=len(slots)))
        graph = self._graphs.get(num_tokens) or self._capture_graph(num_tokens)
        if is_decode:
            graph.packed_batch.copy_(packed_batch)
        else:  # fewer sequences than tokens make a shorter `query_start_loc`, which comes last
            graph.packed_batch[: len(packed_batch)].copy_(packed_batch)
        return graph.replay()

    def _replay_decode(self, slots: Ints, positions: Ints, query_lens: Ints) -> Tensor:
        num_tokens = len(slots)
        size = self._decode_sizes[bisect.bisect_left(self._decode_sizes, num_tokens)]
        graph = self._graphs[size]
        if size == num_tokens:
            graph.packed_batch.copy_(self._slot_table.build_batch(slots, positions, query_lens))
            return graph.replay()
        graph.packed_batch.copy_(self._build_padded_batch(slots, positions, size))
        return graph.replay()[:num_tokens]

    def _capture_graph(self, size: int) -> _Graph:
        empty = np.zeros(0, np.int64)
        packed_batch = self._build_padded_batch(slots=empty, positions=empty, size=size).clone()
        batch = self._slot_table.unpack_batch(packed_batch, num_tokens=size, num_seqs=size)
        graph = _Graph(packed_batch, replay=self._backend.capture(partial(self.model, batch)))
        self._graphs[size] = graph
        return graph

    def _build_padded_batch(self, slots: Ints, positions: Ints, size: int) -> Tensor:
        """Padding rows compute position 0 of the padding slot, whose block and state belong to no sequence."""
        columns = np.full((3, size), [[self._slot_table.padding_slot], [0], [1]])  # slot, position, query length
        columns[0, : len(slots)] = slots
        columns[1, : len(slots)] = positions
        return self._slot_table.build_batch(*columns)
