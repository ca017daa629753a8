"""What a decoder requires of its layers: a forward pass, and allocating their caches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from tokenbus_worker.backends.batch import Batch


@dataclass(frozen=True)
class CacheSizes:
    num_blocks: int  # For every full-attention layer.
    num_window_blocks: int  # For every sliding-window layer.
    num_state_slots: int  # For every recurrent layer.


@dataclass(frozen=True)
class CacheTensors:
    """The tensors that a model keeps between steps."""

    blocks: list[Tensor] = field(default_factory=list)  # The KV cache: every tensor is [num_blocks, ...].
    states: list[Tensor] = field(default_factory=list)  # The state cache: every tensor is [num_state_slots, ...].
    window_blocks: list[Tensor] = field(default_factory=list)  # Every tensor is [num_window_blocks, ...].
    sliding_window: int = 0  # The widest window among the layers that have `window_blocks`.

    def __add__(self, other: "CacheTensors") -> "CacheTensors":
        return CacheTensors(
            blocks=self.blocks + other.blocks,
            states=self.states + other.states,
            window_blocks=self.window_blocks + other.window_blocks,
            sliding_window=max(self.sliding_window, other.sliding_window),
        )


class Layer(ABC):
    @abstractmethod
    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        """Takes and gives [num_tokens, hidden_size]."""

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        """Allocate the layer's cache, if it has one, in place of any earlier cache."""
        return CacheTensors()
