"""A linear layer that applies every token's LoRA adapter."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Backend, Matrix
from tokenbus_worker.distributed import ParallelGroup


@dataclass(frozen=True)
class StackedLora:
    """The LoRA weights of one layer, as stacks with one matrix for every adapter."""

    lora_a: Matrix
    lora_b: Matrix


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
        if self.lora:
            low_rank = self.backend.grouped_linear(x, self.lora.lora_a, batch.adapter_indices)
            lora_output = self.backend.grouped_linear(low_rank, self.lora.lora_b, batch.adapter_indices)
            self.backend.add(output, lora_output)
        if self.reduce_group:
            return self.reduce_group.all_reduce(output)
        return output
