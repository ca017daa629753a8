"""What the layers ask of a backend.

Activations are [rows, width], with rows of any stride. Small parameters (of norms, rope, convolutions) are
contiguous and in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.weights.quantization.weight import QuantType, Weight

Forward = Callable[[], Tensor]
Activation = Literal["identity", "silu", "sigmoid", "relu", "gelu", "gelu_tanh"]
KVCacheDtype = Literal["auto", "int8", "fp8"]
KV_CACHE_MAX = {"int8": 127.0, "fp8": 448.0}  # a head's largest value is stored as this


@dataclass(frozen=True)
class QuantParams:
    """What a backend keeps of a `Coded` besides the codes, in its own layout."""

    type: QuantType
    group_size: int
    columns: int
    input_perm: Tensor | None
    scales: Tensor | None = None
    zeros: Tensor | None = None


@dataclass(frozen=True)
class Matrix:
    """One matrix, or a stack of equal ones."""

    weight: Tensor  # in the backend's own layout
    bias: Tensor | None
    out_features: int
    in_features: int
    quant: QuantParams | None = None


@dataclass(frozen=True)
class NormParams:
    """An RMSNorm's parameters or, with a bias, a LayerNorm's."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class HeadConfig:
    """Those of this rank. A row of qkv is [queries | keys | values], head by head."""

    num_heads: int
    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class KVCache:
    """One layer's KV memory, block first and otherwise in the backend's own layout."""

    keys: Tensor
    values: Tensor
    heads: HeadConfig
    scales: Tensor | None = None  # of 8-bit keys and values: [block, kv head, keys | values, position] in fp32

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.keys, self.values, self.scales) if each is not None]


@dataclass(frozen=True)
class RopeParams:
    cos_sin_cache: Tensor | None = None  # [position, cosines | sines]. A head's values past that width are not rotated.
    q_norm_weight: Tensor | None = None  # the weights of an RMSNorm over each head, ahead of the rotation
    k_norm_weight: Tensor | None = None
    epsilon: float = 0.0


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    sliding_window: int | None = None  # a row sees that many positions, its own included
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)


@dataclass(frozen=True)
class DeltaNetParams:
    """A gated delta rule's parameters. Neighbouring value heads share a key head."""

    num_key_heads: int
    decay_rates: Tensor  # [value heads]: a state decays by exp(-rate * softplus(a + bias))
    dt_bias: Tensor


class Backend(ABC):
    name: str
    dtype: torch.dtype  # of activations
    # Up to this many rows, a graph serves any batch of its number of rows, and is cheap enough to capture on first use.
    max_mixed_graph_rows = 0

    @abstractmethod
    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix: ...

    @abstractmethod
    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        """Of one shape and type and, if coded, with as many columns and groups. Their sources may differ."""

    @abstractmethod
    def allocate_kv_cache(self, blocks: int, heads: HeadConfig, kv_type: KVCacheDtype) -> KVCache: ...

    @abstractmethod
    def gather_token_ids(self, batch: Batch) -> Tensor:
        """Each row's, in int32."""

    @abstractmethod
    def embed(self, indices: Tensor, matrix: Matrix, first: int = 0, scale: float = 1.0) -> Tensor:
        """The matrix's rows stand for the indices from `first` on. Any other gives zeros."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """A linear layer whose result is in fp32."""
        return self.linear(x, matrix).float()

    @abstractmethod
    def grouped_linear(self, x: Tensor, stack: Matrix, choices: Tensor) -> Tensor:
        """A row for each of the int32 choices, through that matrix of the stack, or of zeros for -1.

        Where there are k times as many choices as rows of x, each row serves k neighbouring choices.
        """

    @abstractmethod
    def topk_softmax(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        """The likeliest `count` of each row's softmax, as int32 choices and fp32 weights, both [rows * count]."""

    @abstractmethod
    def moe_combine(self, x: Tensor, weights: Tensor, count: int) -> Tensor:
        """The weighted sum of each `count` neighbouring rows."""

    @abstractmethod
    def add(self, x: Tensor, update: Tensor) -> None:
        """In place."""

    @abstractmethod
    def norm(self, residual: Tensor, update: Tensor | None, scale: NormParams) -> Tensor:
        """Add the update to the residual, in place, and return the sum's norm, contiguous."""

    @abstractmethod
    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        """activation(x) * factor"""

    @abstractmethod
    def rope_and_cache(self, batch: Batch, qkv: Tensor, rotation: RopeParams, cache: KVCache) -> None:
        """Apply rope, in place to the queries, and write keys and values to their blocks."""

    @abstractmethod
    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, focus: AttentionParams) -> Tensor:
        """Each row's queries over its sequence's cache, up to its own position."""

    @abstractmethod
    def causal_conv1d(self, batch: Batch, x: Tensor, taps: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        """A causal convolution of each channel. `taps` is [tap, channel], the oldest first.

        `states` is [state, taps - 1, channel] in fp32: a sequence's last inputs, which this moves on.
        """

    @abstractmethod
    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, delta: DeltaNetParams, states: Tensor
    ) -> Tensor:
        """The gated delta rule, for rows of `gates` that are [b | a], with one of each for a value head.

        `states` is [state, value head, key size, value size] in fp32. The result is contiguous.
        """

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """In place, leave those int64 rows only the allowed tokens: a bit for each, lowest first, in whole 4 bytes."""
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        for some, bits in zip(rows.split(32), allowed.split(32), strict=True):  # start-up measures no room for this
            kept = (bits[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
            logits[some] = logits[some].masked_fill_(kept == 0, -torch.inf)

    @abstractmethod
    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """An int32 token for each row. `tokenbus_worker.sampling.tensors` defines the draws and the choice."""

    def graph_sizes(self) -> list[int] | None:
        """The batch sizes at which to capture decoding unless told otherwise. None if it cannot capture."""
        return None

    def capture(self, forward: Forward) -> Forward:
        """A quicker way to repeat `forward` on the same memory. It must touch tensors through the backend alone."""
        raise NotImplementedError
