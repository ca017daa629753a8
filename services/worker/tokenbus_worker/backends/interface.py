"""The interface of a backend: the operations from which the layers are built, and the parameters of those.

Activations are [num_rows, width], with rows of any stride. Small parameters (of norms, rope and convolutions) are
contiguous and in fp32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.weights.quantization.weight import QuantType, Weight

Forward = Callable[[], Tensor]
Activation = Literal["identity", "silu", "sigmoid", "relu", "gelu", "gelu_tanh", "swiglu_oai"]
KVCacheDtype = Literal["auto", "int8", "fp8"]
KV_CACHE_MAX = {"int8": 127.0, "fp8": 448.0}  # a head's largest value is stored as this
# With "swiglu_oai", gpt-oss's activation, x and the factor are clamped to the limit. The result is then
# x * sigmoid(alpha * x) * (factor + 1).
SWIGLU_OAI_LIMIT = 7.0
SWIGLU_OAI_ALPHA = 1.702
MAX_NGRAM_SIZE = 8  # n-gram lookup compares this many of a context's last tokens
BITMASK_CHUNK_ROWS = 32  # keeps the unpacked bitmasks small, since the profile run reserves no memory for them


class BackendUnavailableError(Exception):
    """The backend cannot run on this host or device."""


@dataclass(frozen=True)
class QuantParams:
    """What a backend keeps of a `QuantizedWeight` besides its `qweight`, in the backend's own layout."""

    quant_type: QuantType
    group_size: int
    num_columns: int  # of `qweight`, padding included
    input_perm: Tensor | None  # for every column, the input that it multiplies, or -1 for padding
    scales: Tensor | None = None
    zeros: Tensor | None = None
    mins: Tensor | None = None
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None


@dataclass(frozen=True)
class Matrix:
    """One weight matrix, or a stack of matrices of one shape."""

    weight: Tensor  # in the backend's own layout
    bias: Tensor | None
    out_features: int
    in_features: int
    quant: QuantParams | None = None

    @property
    def input_perm(self) -> Tensor | None:
        """None where the columns are in the order of the inputs."""
        return self.quant.input_perm if self.quant else None


class MatrixSerializer(Protocol):
    """How a backend's matrices go to the weight cache and come back."""

    def serialize(self, matrix: Matrix) -> tuple[dict[str, Any], list[Tensor]]:
        """A description that JSON can hold, and contiguous tensors in the host's memory."""

    def restore(self, description: dict[str, Any], fill: Callable[[Tensor], None]) -> Matrix:
        """Allocates those tensors, and has `fill` give each its contents, in the same order."""


@dataclass(frozen=True)
class NormParams:
    """An RMSNorm's parameters or, with a bias, a LayerNorm's."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class HeadConfig:
    """The attention heads of this rank. A row of qkv is [queries | keys | values], head by head."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    # As in multi-head latent attention (MLA), one KV head whose key is also its value. A row of qkv has no values then.
    is_latent: bool = False

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def qkv_size(self) -> int:
        kv_size = self.num_kv_heads * self.head_dim
        return self.q_size + (kv_size if self.is_latent else 2 * kv_size)


@dataclass(frozen=True)
class KVCache:
    """One layer's KV cache. The first dimension is the block, and the others are in the backend's own layout."""

    keys: Tensor
    values: Tensor  # In a latent cache, this is `keys`.
    heads: HeadConfig
    scales: Tensor | None = None  # of 8-bit keys and values: [block, kv head, keys | values, position] in fp32

    @property
    def tensors(self) -> list[Tensor]:
        values = None if self.heads.is_latent else self.values
        return [tensor for tensor in (self.keys, values, self.scales) if tensor is not None]


@dataclass(frozen=True)
class RopeParams:
    cos_sin_cache: Tensor | None = None  # [position, cos | sin]. A head's dims past that width are not rotated.
    q_norm_weight: Tensor | None = None  # the weights of an RMSNorm over each head, applied before rope
    k_norm_weight: Tensor | None = None
    epsilon: float = 0.0
    v_norm_weight: Tensor | None = None
    q_scales: Tensor | None = None  # [position]: a factor for the queries


@dataclass(frozen=True)
class AttentionParams:
    """A latent cache takes the scale alone."""

    scale: float
    sliding_window: int | None = None  # a token attends to this many positions, its own included
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    sinks: Tensor | None = None  # [num_heads]: a further score in every softmax, whose value is zero
    is_bidirectional: bool = False  # whether a token also attends to the later rows of its sequence, as in an encoder


@dataclass(frozen=True)
class RoutingParams:
    """How a router's logits become a token's experts and their weights.

    The logits become scores. The `top_k` experts with the highest sums of score and `selection_bias` are chosen.
    Their weights are their scores, renormalized if so asked, times their `expert_scales`.
    """

    top_k: int
    renormalize: bool  # whether the chosen scores are scaled to sum to 1
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    selection_bias: Tensor | None = None  # [num_experts]
    expert_scales: Tensor | None = None  # [num_experts]
    # Adjacent experts form groups, which are ranked by the sum of their best two. Only the best groups are chosen from.
    num_groups: int = 1
    top_k_groups: int = 1


@dataclass(frozen=True)
class DeltaNetParams:
    """A gated delta rule's parameters. Adjacent value heads share a key head."""

    num_key_heads: int
    decay_rates: Tensor  # [num_value_heads]: a state decays by exp(-rate * softplus(a + dt_bias))
    dt_bias: Tensor  # [num_value_heads]


@dataclass(frozen=True)
class ScanParams:
    """Mamba-2's parameters, each as [num_heads]. With dt = softplus(input + dt_bias), a token does this to a head:

    state = exp(-decay_rate * dt) * state + outer(b, dt * x); out = c @ state + skip * x
    """

    decay_rates: Tensor
    dt_bias: Tensor
    skip: Tensor


class Backend(ABC):
    name: str
    dtype: torch.dtype  # of activations
    # Up to this many rows, a graph serves any mix of prefill and decode, and is cheap enough to capture on first use.
    max_mixed_graph_rows = 0
    takes_empty_sequences = False  # whether a batch may end in sequences with no rows, as a padded graph's does
    is_batch_invariant = False  # whether a token has the same bits alone and in any batch
    rounds_products = False  # whether a linear layer is less exact than `dtype`, unless its weights are fp32
    serializer: MatrixSerializer | None = None  # Only a backend that has one uses the weight cache.

    @abstractmethod
    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix: ...

    @abstractmethod
    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        """The weights share a shape and a type and, if quantized, their columns and groups. `input_perm` may differ."""

    @abstractmethod
    def write_matrix(self, stack: Matrix, index: int, weight: Tensor) -> None:
        """Overwrite one matrix, in place. `weight` is in fp32, as were those that the stack was packed from."""

    @abstractmethod
    def allocate_kv_cache(self, num_blocks: int, heads: HeadConfig, kv_cache_dtype: KVCacheDtype) -> KVCache: ...

    @abstractmethod
    def gather_token_ids(self, batch: Batch) -> Tensor:
        """The token id of every row, in int32."""

    @abstractmethod
    def embed(self, indices: Tensor, matrix: Matrix, first_index: int = 0, scale: float = 1.0) -> Tensor:
        """The matrix holds the embeddings from `first_index` on. An index outside of it gives zeros."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """A linear layer whose result is in fp32."""
        return self.linear(x, matrix).float()

    @abstractmethod
    def grouped_linear(self, x: Tensor, stack: Matrix, matrix_ids: Tensor) -> Tensor:
        """One output row for every int32 id: a row of `x` through that matrix of the stack, or zeros for the id -1.

        With k times as many ids as rows of `x`, each row is the input for k adjacent ids.
        """

    def fused_linear(self, x: Tensor, parts: Sequence[Matrix]) -> Tensor:
        """The outputs of `linear` for every part, side by side. The parts may be of unlike types."""
        outputs = [self.linear(x, part) for part in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    def fused_grouped_linear(self, x: Tensor, parts: Sequence[Matrix], matrix_ids: Tensor) -> Tensor:
        """The same for `grouped_linear`."""
        outputs = [self.grouped_linear(x, part, matrix_ids) for part in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    @abstractmethod
    def head_matrix_ids(self, batch: Batch, num_heads: int, by_adapter: bool) -> Tensor:
        """For `grouped_linear`, an id for every head of every token: the head's index.

        With `by_adapter`, the stack has `num_heads` matrices for every adapter, and a token without one gets -1.
        """

    def expert_lora_ids(self, batch: Batch, expert_ids: Tensor, num_experts: int) -> Tensor:
        """For `grouped_linear`, the experts' ids in a stack that has `num_experts` matrices for every adapter.

        `expert_ids` is [num_tokens * top_k]. A token without an adapter gets -1.
        """
        ids = batch.adapter_indices[:, None] * num_experts + expert_ids.view(batch.num_tokens, -1)
        return ids.clamp_(min=-1).flatten()

    @abstractmethod
    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts side by side, contiguous."""

    @abstractmethod
    def select_experts(self, logits: Tensor, params: RoutingParams) -> tuple[Tensor, Tensor]:
        """Every row's experts, as int32 ids and fp32 weights, both [num_rows * top_k]."""

    @abstractmethod
    def moe_combine(self, x: Tensor, topk_weights: Tensor, top_k: int) -> Tensor:
        """The weighted sum of every `top_k` adjacent rows."""

    @abstractmethod
    def add(self, x: Tensor, update: Tensor, update_scale: float = 1.0, sum_scale: float = 1.0) -> None:
        """x = (x + update * update_scale) * sum_scale, in place."""

    @abstractmethod
    def norm(self, residual: Tensor, update: Tensor | None, params: NormParams) -> Tensor:
        """Add the update to the residual, in place, and return the sum's norm, contiguous."""

    @abstractmethod
    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        """activation(x) * factor"""

    @abstractmethod
    def rope_and_cache(self, batch: Batch, qkv: Tensor, params: RopeParams, cache: KVCache) -> None:
        """Apply rope, in place to the queries, and write keys and values to their blocks.

        A layer that reads another layer's cache passes the queries alone, and nothing is written.
        """

    @abstractmethod
    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, params: AttentionParams) -> Tensor:
        """Attention of every row's queries over its sequence's KV cache.

        A block that lies wholly before the window of a sequence's first row is not read, nor is its table's entry.
        """

    @abstractmethod
    def causal_conv1d(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        """A causal convolution of each channel. `weight` is [kernel_size, channel], for the oldest input first.

        `states` is [state slot, kernel_size - 1, channel] in fp32. It holds a sequence's last inputs, and is updated.
        """

    @abstractmethod
    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor
    ) -> Tensor:
        """The gated delta rule. A row of `gates` is [b | a], with one b and one a for every value head.

        `states` is [state slot, value head, key dim, value dim] in fp32, and is updated. The result is contiguous.
        """

    @abstractmethod
    def selective_scan(self, batch: Batch, xbc: Tensor, dt: Tensor, params: ScanParams, states: Tensor) -> Tensor:
        """Mamba-2's recurrence. A row of `xbc` is [x of every head | b | c], and one of `dt` has an entry for a head.

        `states` is [state slot, head, state dim, head dim] in fp32, and is updated. The result is contiguous.
        """

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmasks: Tensor) -> None:
        """In the int64 `rows` of `logits`, set to -inf every token whose bit is clear.

        A row of `bitmasks` is uint8, padded to a multiple of 4 bytes, with the lowest bit first.
        """
        vocab_size = logits.shape[1]
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        chunks = zip(rows.split(BITMASK_CHUNK_ROWS), bitmasks.split(BITMASK_CHUNK_ROWS), strict=True)
        for chunk_rows, chunk_bitmasks in chunks:
            bits = (chunk_bitmasks[:, :, None] >> shifts & 1).flatten(1)[:, :vocab_size]
            logits[chunk_rows] = logits[chunk_rows].masked_fill_(bits == 0, -torch.inf)

    @abstractmethod
    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        """An int32 token id for every row. `tokenbus_worker.sampling.tensors` defines `params` and the result."""

    def write_ngram_drafts(self, token_ids: Tensor, requests: Tensor, max_context_len: int, max_draft_len: int) -> None:
        """Append a draft to contexts in `token_ids`. An int32 row of `requests` is (slot, context_len, draft_len).

        A draft is what followed the longest earlier match of the context's last tokens, and the latest of those. It
        repeats itself where the context ends, so with no match it repeats the last token. The two ints are bounds.
        """
        slots, context_lens, draft_lens = requests.long().split(1, dim=1)
        contexts = token_ids[slots[:, 0], :max_context_len]
        padded = torch.nn.functional.pad(contexts, (MAX_NGRAM_SIZE, 0), value=-1)
        ngrams = padded.unfold(1, MAX_NGRAM_SIZE, 1).flip(2)  # [request, end, distance before that end]
        last_ngrams = ngrams.take_along_dim(context_lens[:, :, None], dim=1)
        match_lens = (ngrams == last_ngrams).cumprod(dim=2, dtype=torch.int8).sum(dim=2)
        ends = torch.arange(ngrams.shape[1], device=token_ids.device)
        ranks = torch.where(ends < context_lens, match_lens * context_lens + ends, 0)
        match_ends = ranks.argmax(dim=1, keepdim=True)
        offsets = torch.arange(max_draft_len, device=token_ids.device).minimum(draft_lens - 1)
        drafts = contexts.gather(1, match_ends + offsets % (context_lens - match_ends))
        token_ids[slots, context_lens + offsets] = drafts

    def graph_sizes(self) -> list[int] | None:
        """The default batch sizes at which to capture decoding. None if the backend has no graphs."""
        return None

    def capture(self, forward: Forward) -> Forward:
        """A function that replays `forward` on the same memory. `forward` must compute through the backend alone."""
        raise NotImplementedError
