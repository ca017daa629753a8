"""A linear layer that applies every token's LoRA adapter."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Backend, Matrix
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.weights.lora import LoraWeights


@dataclass(frozen=True)
class StackedLora:
    """The LoRA weights of one layer, as stacks with one matrix for every adapter, or for every expert of each."""

    lora_a: Matrix
    lora_b: Matrix

    @classmethod
    def pack(cls, matrices: list[LoraWeights], backend: Backend) -> "StackedLora":
        return cls(
            lora_a=backend.pack_stack([matrix.lora_a for matrix in matrices]),
            lora_b=backend.pack_stack([matrix.lora_b for matrix in matrices]),
        )

    def add_to(self, output: Tensor, x: Tensor, matrix_ids: Tensor, backend: Backend) -> None:
        """Add the update for the input `x` to the layer's output, in place. The id -1 adds nothing."""
        low_rank = backend.grouped_linear(x, self.lora_a, matrix_ids)
        backend.add(output, backend.grouped_linear(low_rank, self.lora_b, matrix_ids))


@dataclass(frozen=True)
class Linear:
    backend: Backend
    parts: list[Matrix]  # Their outputs lie side by side. Only layers of unlike types are fused from several.
    lora: StackedLora | None = None
    reduce_group: ParallelGroup | None = None  # A row-parallel layer sums its output over this group.

    @property
    def in_features(self) -> int:
        return self.parts[0].in_features

    @property
    def out_features(self) -> int:
        return sum(part.out_features for part in self.parts)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        output = self.backend.fused_linear(x, self.parts)
        if self.lora and batch.applies_lora:
            self.lora.add_to(output, x, batch.adapter_indices, self.backend)
        if self.reduce_group:
            return self.reduce_group.all_reduce(output)
        return output
