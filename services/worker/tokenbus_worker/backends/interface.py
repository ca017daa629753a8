"""What the layers ask of a backend. Activations are [rows, width], with rows of any stride."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenbus_worker.batch import Batch

Forward = Callable[[], Tensor]


@dataclass(frozen=True)
class Matrix:
    weight: Tensor  # in the backend's own layout
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Heads:
    """Those of this rank. A row of qkv is [queries | keys | values], head by head."""

    queries: int
    kv: int
    size: int


@dataclass(frozen=True)
class Cache:
    """One layer's KV memory, block first and otherwise in the backend's own layout."""

    keys: Tensor
    values: Tensor
    heads: Heads


@dataclass(frozen=True)
class Rotation:
    angles: Tensor  # [position, cosines | sines], in fp32
    query_scale: Tensor | None = None  # the weights of an RMSNorm over each head, ahead of the rotation
    key_scale: Tensor | None = None
    epsilon: float = 0.0


class Backend(ABC):
    name: str
    dtype: torch.dtype  # of activations

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """Take in a weight of [outputs, inputs]."""

    @abstractmethod
    def cache(self, blocks: int, heads: Heads) -> Cache: ...

    @abstractmethod
    def embed(self, batch: Batch, matrix: Matrix, first_token: int) -> Tensor:
        """The matrix's rows are the tokens from `first_token` on. Any other token gives zeros."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """A linear layer whose result is in fp32."""
        return self.linear(x, matrix).float()

    @abstractmethod
    def norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        """Add the update to the residual, in place, and return the sum's RMSNorm."""

    @abstractmethod
    def activate(self, x: Tensor) -> Tensor:
        """SiLU(gate) * up, for rows of [gate | up]."""

    @abstractmethod
    def rotate_and_store(self, batch: Batch, qkv: Tensor, rotation: Rotation, cache: Cache) -> None:
        """Apply rope, in place to the queries, and write keys and values to their blocks."""

    @abstractmethod
    def attend(self, batch: Batch, qkv: Tensor, cache: Cache, scale: float) -> Tensor:
        """Each row's queries over its sequence's cache, up to its own position."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """An int32 token for each row. `tokenbus_worker.draws` defines the draws and the choice."""

    def graph_sizes(self) -> list[int] | None:
        """The batch sizes at which to capture decoding unless told otherwise. None if it cannot capture."""
        return None

    def capture(self, forward: Forward) -> Forward:
        """A quicker way to repeat `forward` on the same memory. It must touch tensors through the backend alone."""
        raise NotImplementedError
