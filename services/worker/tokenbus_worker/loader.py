"""Bringing this rank's slices of a checkpoint into the backend's form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenbus_worker.backends.interface import Backend, Matrix
from tokenbus_worker.checkpoint import Checkpoint
from tokenbus_worker.ranks import Ranks


@dataclass(frozen=True)
class Split:
    """One side of a matrix: its whole size, and the part that this rank holds."""

    size: int
    own: range

    @property
    def slice(self) -> slice:
        return slice(self.own.start, self.own.stop)

    def times(self, factor: int) -> "Split":
        return Split(self.size * factor, range(self.own.start * factor, self.own.stop * factor))


@dataclass(frozen=True)
class Loader:
    checkpoint: Checkpoint
    backend: Backend
    ranks: Ranks
    place: torch.device
    positions: int  # the longest sequence

    def split(self, size: int) -> Split:
        return Split(size, self.ranks.share(size))

    def vector(self, name: str, size: int) -> Tensor:
        vector = self.checkpoint.read(f"{name}.weight", (size,), (slice(None),))
        return vector.to(self.place, self.backend.dtype, copy=True)

    def by_outputs(self, outputs: dict[str, Split], inputs: int, bias: bool = False) -> Matrix:
        """Several layers with one input as one matrix. Each rank computes some of the outputs."""
        read, parts = self.checkpoint.read, outputs.items()
        weights = [read(f"{name}.weight", (split.size, inputs), (split.slice,)) for name, split in parts]
        biases = [read(f"{name}.bias", (split.size,), (split.slice,)) for name, split in parts if bias]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return self.backend.matrix(weight, torch.cat(biases) if bias else None)

    def by_inputs(self, name: str, outputs: int, inputs: Split, bias: bool = False) -> Matrix:
        """Each rank has some of the inputs, and the ranks' results are to be summed."""
        read, everything = self.checkpoint.read, slice(None)
        weight = read(f"{name}.weight", (outputs, inputs.size), (everything, inputs.slice))
        once = bias and self.ranks.rank == 0
        return self.backend.matrix(weight, read(f"{name}.bias", (outputs,), (everything,)) if once else None)
