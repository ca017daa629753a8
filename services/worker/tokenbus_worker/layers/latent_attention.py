"""Multi-head latent attention (MLA), absorbed for prefill and decode alike, so that both give the same bits.

A token's keys and values are projections of one latent vector, and only that vector is cached, after the key's rope
part. The key projection is applied to the queries instead, and the value projection to the attention's output.
Every rank holds the whole latent.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import AttentionParams, Backend, HeadConfig, Matrix, NormParams, RopeParams
from tokenbus_worker.layers.interface import CacheSizes, CacheTensors, Layer
from tokenbus_worker.layers.linear import Linear, StackedLora
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.weights.lora import LoraAdapter, LoraLayer, LoraWeights
from tokenbus_worker.weights.sharding import Shard, WeightSlice


@dataclass(frozen=True)
class LatentSizes:
    latent_dim: int
    rope_dim: int  # The dims of a query or key head that rope rotates.
    nope_dim: int  # Its other dims.
    value_dim: int


@dataclass(frozen=True)
class HeadwiseLinear:
    """A linear layer with a matrix for every head. It takes and gives [num_tokens, num_heads * size]."""

    backend: Backend
    num_heads: int
    stack: Matrix
    lora: StackedLora | None  # with `num_heads` matrices for every adapter

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend = self.backend
        by_head = self._contiguous(x).view(batch.num_tokens * self.num_heads, -1)
        head_ids = backend.head_matrix_ids(batch, self.num_heads, by_adapter=False)
        output = backend.grouped_linear(by_head, self.stack, head_ids)
        if self.lora and batch.applies_lora:
            lora_ids = backend.head_matrix_ids(batch, self.num_heads, by_adapter=True)
            low_rank = backend.grouped_linear(by_head, self.lora.lora_a, lora_ids)
            backend.add(output, backend.grouped_linear(low_rank, self.lora.lora_b, lora_ids))
        return self._contiguous(output).view(batch.num_tokens, -1)

    def _contiguous(self, x: Tensor) -> Tensor:
        return x if x.is_contiguous() else self.backend.concat([x])


def absorb_kv_b_proj(
    loader: WeightLoader, name: str, heads: Shard, sizes: LatentSizes
) -> tuple[HeadwiseLinear, HeadwiseLinear]:
    """The stored layer from the latent to every head's [key | value], as two layers.

    The first turns a query's [nope | rope] into [rope | latent]. The second turns an output's [rope | latent] into a
    value, and ignores the rope part.
    """
    backend = loader.backend
    num_heads = len(heads.local)
    weight_slice = WeightSlice.sharded(name, heads.scaled(sizes.nope_dim + sizes.value_dim))
    latent = Shard.whole(sizes.latent_dim)

    def split(matrix: Tensor) -> tuple[Tensor, ...]:
        """The rows for the keys and those for the values, each as [head, row, column]."""
        by_head: Tensor = matrix.unflatten(0, (num_heads, -1))
        return by_head.tensor_split([sizes.nope_dim], dim=1)

    def pack(matrices: Tensor) -> Matrix:
        return backend.pack_stack(list(matrices.contiguous()))

    keys, values = split(loader.dense_shard(weight_slice, latent))
    query_weight = F.pad(keys.mT, (0, sizes.rope_dim, sizes.rope_dim, 0))
    query_weight[:, : sizes.rope_dim, sizes.nope_dim :] = torch.eye(sizes.rope_dim)
    value_weight = F.pad(values, (sizes.rope_dim, 0))

    def split_lora(adapter: LoraAdapter) -> tuple[Tensor, ...]:
        """`lora_a` with columns for the rope part, and the two parts of `lora_b`."""
        weights = adapter.fused_weights([weight_slice], latent)
        return F.pad(weights.lora_a, (sizes.rope_dim, 0)), *split(weights.lora_b)

    def query_lora_of(adapter: LoraAdapter) -> list[LoraWeights]:
        """The queries meet the transpose of the key projection, so its two factors change places."""
        lora_a, keys_b, _ = split_lora(adapter)
        return [LoraWeights(lora_a=F.pad(key_b.T, (0, sizes.rope_dim)), lora_b=lora_a.T) for key_b in keys_b]

    def value_lora_of(adapter: LoraAdapter) -> list[LoraWeights]:
        lora_a, _, values_b = split_lora(adapter)
        return [LoraWeights(lora_a=lora_a, lora_b=value_b) for value_b in values_b]

    query_lora = loader.stacked_lora(LoraLayer(query_lora_of))
    value_lora = loader.stacked_lora(LoraLayer(value_lora_of))
    return (
        HeadwiseLinear(backend, num_heads, pack(query_weight), query_lora),
        HeadwiseLinear(backend, num_heads, pack(value_weight), value_lora),
    )


@dataclass
class LatentAttention(Layer):
    loader: WeightLoader
    sizes: LatentSizes
    q_a_proj: Linear | None  # With this and its norm, the queries too go through a low rank.
    q_a_norm: NormParams | None
    q_proj: Linear  # Gives [nope | rope] for every head.
    kv_a_proj: Linear  # Gives [latent | rope].
    kv_a_norm: NormParams
    absorb_query: HeadwiseLinear
    expand_value: HeadwiseLinear
    o_proj: Linear
    rope: RopeParams
    params: AttentionParams

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        head_dim = self.sizes.rope_dim + self.sizes.latent_dim
        heads = HeadConfig(self.absorb_query.num_heads, num_kv_heads=1, head_dim=head_dim, is_latent=True)
        self._kv_cache = self.loader.backend.allocate_kv_cache(
            cache_sizes.num_blocks, heads, self.loader.kv_cache_dtype
        )
        return CacheTensors(blocks=self._kv_cache.tensors)

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        q_input = hidden_states
        if self.q_a_proj and self.q_a_norm:
            q_input = backend.norm(self.q_a_proj(hidden_states, batch), None, self.q_a_norm)
        queries = self.absorb_query(self.q_proj(q_input, batch), batch)
        latent, key_rope = self.kv_a_proj(hidden_states, batch).tensor_split([self.sizes.latent_dim], dim=1)
        qk = backend.concat([queries, key_rope, backend.norm(latent, None, self.kv_a_norm)])
        backend.rope_and_cache(batch, qk, self.rope, self._kv_cache)
        attn_output = backend.paged_attention(batch, qk, self._kv_cache, self.params)
        return self.o_proj(self.expand_value(attn_output, batch), batch)
