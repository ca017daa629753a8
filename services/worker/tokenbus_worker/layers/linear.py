"""A linear layer, with each row's adapter applied."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Backend, Matrix
from tokenbus_worker.distributed import ParallelGroup


@dataclass(frozen=True)
class Linear:
    backend: Backend
    matrix: Matrix
    low_rank: list[Matrix]  # the stacks of the adapters' two factors, or nothing
    ranks: ParallelGroup | None  # whose results are to be summed

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        out = self.backend.linear(x, self.matrix)
        if self.low_rank:
            for factors in self.low_rank:
                x = self.backend.grouped_linear(x, factors, batch.adapter_indices)
            self.backend.add(out, x)
        return self.ranks.all_reduce(out) if self.ranks else out
