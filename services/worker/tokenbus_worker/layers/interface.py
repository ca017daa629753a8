"""What a decoder asks of each of its layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from tokenbus_worker.backends.batch import Batch


@dataclass(frozen=True)
class CacheTensors:
    """What a model keeps between steps."""

    blocks: list[Tensor] = field(default_factory=list)  # each with a row for every KV block
    states: list[Tensor] = field(default_factory=list)  # and for every place in the state cache

    def __add__(self, other: "CacheTensors") -> "CacheTensors":
        return CacheTensors(self.blocks + other.blocks, self.states + other.states)


class Layer(ABC):
    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...

    def allocate(self, blocks: int, states: int) -> CacheTensors:
        return CacheTensors()
