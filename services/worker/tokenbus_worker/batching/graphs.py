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

# The sizes of graphs with prefill lie a 16th of the next power of two apart, within these bounds.
MIN_MIXED_SIZE_STEP = 16
MAX_MIXED_SIZE_STEP = 128


@dataclass(frozen=True)
class GraphSizes:
    """A graph's size is its number of tokens. A batch is padded to the next size that was captured."""

    decode: list[int]  # in rising order
    max_mixed_tokens: int = 0  # the largest size for steps with prefill

    def mixed(self) -> list[int]:
        sizes = []
        size = 0
        while size < self.max_mixed_tokens:
            size += min(max(MIN_MIXED_SIZE_STEP, (1 << size.bit_length()) // 16), MAX_MIXED_SIZE_STEP)
            sizes.append(min(size, self.max_mixed_tokens))
        return sizes


@dataclass(frozen=True)
class _Graph:
    num_tokens: int
    num_seqs: int
    applies_lora: bool
    packed_batch: Tensor  # the static input, which every replay reads
    replay: Forward


class GraphRunner:
    def __init__(self, backend: Backend, slot_table: SlotTable, model: Model) -> None:
        self.model = model
        self._backend = backend
        self._slot_table = slot_table
        # These two are in rising order of size, and empty while graphs are off.
        self._decode_graphs: list[_Graph] = []
        self._mixed_graphs: list[_Graph] = []
        # By size and by whether they apply LoRA, for a backend that captures on first use.
        self._unpadded_graphs: dict[tuple[int, bool], _Graph] = {}
        # Any other backend has one graph for a size and warms up one set of kernels, which must serve adapters too.
        self._always_applies_lora = not backend.max_mixed_graph_rows

    def capture(self, sizes: GraphSizes) -> None:
        """Capture these sizes, unless there are graphs already."""
        if self._decode_graphs or not self.model.capturable:
            return
        # The largest come first, since the smaller graphs fit in their memory.
        self._mixed_graphs = [self._capture_mixed(size) for size in reversed(sizes.mixed())][::-1]
        self._decode_graphs = [
            self._capture_decode(size, self._always_applies_lora) for size in reversed(sizes.decode)
        ][::-1]

    def clear(self) -> None:
        self._decode_graphs = []
        self._mixed_graphs = []
        self._unpadded_graphs = {}

    def has_decode_graph(self, num_tokens: int) -> bool:
        return bool(self._decode_graphs) and num_tokens <= self._decode_graphs[-1].num_tokens

    def forward(self, slots: Ints, num_computed_tokens: Ints, query_lens: Ints) -> Tensor:
        """The hidden states, [num_tokens, hidden_size]. The next forward pass may overwrite them."""
        num_tokens = int(query_lens.sum())
        is_decode = num_tokens == len(slots)
        graph = _smallest_graph(self._decode_graphs, num_tokens) if is_decode else None
        graph = graph or _smallest_graph(self._mixed_graphs, num_tokens)
        applies_lora = self._always_applies_lora or bool(self._slot_table.ids_with_adapter)
        if graph and graph.applies_lora == applies_lora:
            padded = self._pad(slots, num_computed_tokens, query_lens, graph.num_tokens, graph.num_seqs)
            graph.packed_batch.copy_(self._slot_table.build_batch(*padded))
            hidden_states = graph.replay()
            return hidden_states if num_tokens == graph.num_tokens else hidden_states[:num_tokens]

        packed_batch = self._slot_table.build_batch(slots, num_computed_tokens, query_lens)
        if not self._decode_graphs or num_tokens > self._backend.max_mixed_graph_rows:
            batch = self._slot_table.unpack_batch(packed_batch, num_tokens, len(slots), applies_lora=applies_lora)
            return self.model(batch)
        key = (num_tokens, applies_lora)
        if key not in self._unpadded_graphs:
            self._unpadded_graphs[key] = self._capture_decode(num_tokens, applies_lora)
        graph = self._unpadded_graphs[key]
        # Fewer sequences than tokens make a shorter `query_start_loc`, which comes last.
        graph.packed_batch[: len(packed_batch)].copy_(packed_batch)
        return graph.replay()

    def _capture_decode(self, size: int, applies_lora: bool) -> _Graph:
        return self._capture_graph(size, num_seqs=size, is_mixed=False, applies_lora=applies_lora)

    def _capture_mixed(self, size: int) -> _Graph:
        """The graph has room for every running sequence, and for every padding row as a sequence of its own."""
        num_seqs = min(size, self._slot_table.num_slots + MAX_MIXED_SIZE_STEP)
        return self._capture_graph(size, num_seqs, is_mixed=True, applies_lora=self._always_applies_lora)

    def _capture_graph(self, num_tokens: int, num_seqs: int, is_mixed: bool, applies_lora: bool) -> _Graph:
        """The run for the capture has every row in the padding slot, and so changes no sequence."""
        slots = np.full(num_seqs, self._slot_table.padding_slot)
        query_lens = np.bincount(np.arange(num_tokens) % num_seqs)
        packed_batch = self._slot_table.build_batch(slots, np.zeros_like(slots), query_lens).clone()
        batch = self._slot_table.unpack_batch(packed_batch, num_tokens, num_seqs, is_mixed, applies_lora)
        replay = self._backend.capture(partial(self.model, batch))
        return _Graph(num_tokens, num_seqs, applies_lora, packed_batch, replay)

    def _pad(
        self, slots: Ints, num_computed_tokens: Ints, query_lens: Ints, num_tokens: int, num_seqs: int
    ) -> tuple[Ints, Ints, Ints]:
        """Append a sequence for every missing row, and then empty ones.

        A padding row computes position 0 of the padding slot, whose block and state belong to no sequence.
        """
        num_given = len(slots)
        if num_given == num_seqs:
            return slots, num_computed_tokens, query_lens
        columns = np.zeros((3, num_seqs), np.int64)
        columns[:, :num_given] = slots, num_computed_tokens, query_lens
        padded_slots, padded_num_computed_tokens, padded_query_lens = columns
        padded_slots[num_given:] = self._slot_table.padding_slot
        num_padding_rows = num_tokens - int(query_lens.sum())
        padded_query_lens[num_given : num_given + num_padding_rows] = 1
        return padded_slots, padded_num_computed_tokens, padded_query_lens


def _smallest_graph(graphs: list[_Graph], num_tokens: int) -> _Graph | None:
    index = bisect.bisect_left(graphs, num_tokens, key=lambda graph: graph.num_tokens)
    return graphs[index] if index < len(graphs) else None
