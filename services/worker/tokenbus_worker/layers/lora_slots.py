"""The slots of --max-loras: LoRA stacks of a fixed size, which are filled in place so that graphs stay valid."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenbus_common.errors import FatalError, NoRoomError
from tokenbus_common.model.adapter_files import AdapterFiles
from tokenbus_common.model.adapter_ranks import RankLimits
from tokenbus_worker.arithmetic import GIB
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.layers.linear import StackedLora
from tokenbus_worker.weights.checkpoint import Checkpoint
from tokenbus_worker.weights.lora import LoraAdapter, LoraLayer, LoraWeights

AdapterWeights = list[list[LoraWeights]]  # by layer, and then by matrix


@dataclass(eq=False)
class _LayerSlots:
    layer: LoraLayer
    stacks: StackedLora
    refusal: str | None = None  # why no adapter may target the layer


class LoraSlots:
    """Call `allocate` for every layer while the model is built. The stacks may take `max_bytes` in all."""

    def __init__(
        self, num_slots: int, rank_limits: RankLimits, backend: Backend, checkpoint: Checkpoint, max_bytes: int
    ) -> None:
        self.num_bytes = 0
        self._num_slots = num_slots
        self._rank_limits = rank_limits
        self._backend = backend
        self._checkpoint = checkpoint
        self._max_bytes = max_bytes
        self._layers: list[_LayerSlots] = []
        self._layers_without_slots: list[LoraLayer] = []

    def allocate(self, layer: LoraLayer) -> StackedLora | None:
        """The layer's stacks, filled with zeros. None if its rank is limited to 0."""
        lora_rank = layer.num_fused * (self._rank_limits.expert if layer.is_expert else self._rank_limits.linear)
        if lora_rank == 0:
            self._layers_without_slots.append(layer)
            return None
        matrices = layer.weights_of(LoraAdapter.empty())
        zeros = matrices[0].padded_to(lora_rank)
        num_matrices = self._num_slots * len(matrices)
        self.num_bytes += num_matrices * zeros.num_weights * self._backend.dtype.itemsize
        if self.num_bytes > self._max_bytes:
            raise NoRoomError(
                f"the slots for adapters do not fit in the {self._max_bytes / GIB:.1f} GiB that the weights leave. "
                "Lower --max-loras, --max-lora-rank or --max-expert-lora-rank"
            )
        stacks = StackedLora.pack([zeros] * num_matrices, self._backend)
        self._layers.append(_LayerSlots(layer, stacks))
        return stacks

    def refuse(self, stacks: StackedLora, cause: str) -> None:
        """From now on, `read` fails for an adapter that targets the layer."""
        for layer_slots in self._layers:
            if layer_slots.stacks is stacks:
                layer_slots.refusal = cause

    def read(self, name: str, files: AdapterFiles) -> AdapterWeights:
        """This rank's shards of an adapter, or FatalError. Any thread may call it, since it leaves the slots alone."""
        adapter = LoraAdapter.parse(name, files, self._rank_limits)
        for layer in self._layers_without_slots:
            layer.weights_of(adapter)  # raises if the adapter targets the layer, as any rank passes the limit
        weights = []
        for layer_slots in self._layers:
            matrices = layer_slots.layer.weights_of(adapter)
            if layer_slots.refusal and any(matrix.lora_rank for matrix in matrices):
                raise FatalError(layer_slots.refusal)
            weights.append(matrices)
        adapter.check_all_used(self._checkpoint)
        return weights

    def write(self, slot: int, weights: AdapterWeights) -> Iterator[int]:
        """Overwrites the whole slot, one matrix for each item. An item is the number of weights that were written."""
        for layer_slots, matrices in zip(self._layers, weights, strict=True):
            stacks = layer_slots.stacks
            for index, matrix in enumerate(matrices, start=slot * len(matrices)):
                padded = matrix.padded_to(stacks.lora_a.out_features)
                self._backend.write_matrix(stacks.lora_a, index, padded.lora_a)
                self._backend.write_matrix(stacks.lora_b, index, padded.lora_b)
                yield padded.num_weights
