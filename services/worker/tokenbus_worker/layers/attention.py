"""Self-attention over the paged KV cache."""

from dataclasses import dataclass, replace

from torch import Tensor

from tokenbus_worker.backends.batch import Batch, ImageRows
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, KVCache, RopeParams
from tokenbus_worker.layers.interface import CacheSizes, CacheTensors, Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader


@dataclass
class Attention(Layer):
    loader: WeightLoader
    heads: HeadConfig
    qkv_proj: Linear  # Gives [q | k | v], or [q | k | v | gate] if the attention output has a sigmoid gate.
    o_proj: Linear
    rope: RopeParams
    params: AttentionParams
    # An earlier layer whose KV cache this one uses. If `qkv_proj` gives q alone, it reads that layer's keys and values.
    kv_source: "Attention | None" = None

    def __post_init__(self) -> None:
        self._has_output_gate = self.qkv_proj.out_features > self.heads.qkv_size
        window = self.params.sliding_window
        self._window = window if window and window < self.loader.max_seq_len else 0  # A wider one never slides.

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        if self.kv_source:
            self._kv_cache: KVCache = self.kv_source._kv_cache
            return CacheTensors()
        num_blocks = cache_sizes.num_window_blocks if self._window else cache_sizes.num_blocks
        self._kv_cache = self.loader.backend.allocate_kv_cache(num_blocks, self.heads, self.loader.kv_cache_dtype)
        if self._window:
            return CacheTensors(window_blocks=self._kv_cache.tensors, sliding_window=self._window)
        return CacheTensors(blocks=self._kv_cache.tensors)

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        backend = self.loader.backend
        qkv = self.qkv_proj(hidden_states, batch)
        gate = None
        if self._has_output_gate:
            gate = qkv[:, self.heads.qkv_size :]
            qkv = qkv[:, : self.heads.qkv_size]
        if self._window:
            batch = replace(batch, block_tables=batch.window_block_tables)
        # All keys and values are cached before any token attends, because a sequence may read blocks of a shared
        # prefix that another sequence fills in the same step.
        backend.rope_and_cache(
            batch, qkv, self._image_rope(batch.images) if batch.images else self.rope, self._kv_cache
        )
        attn_output = backend.paged_attention(batch, qkv, self._kv_cache, self.params)
        if batch.images:
            self._attend_both_ways(batch.images, qkv, attn_output)
        if gate is not None:
            attn_output = backend.activate(gate, attn_output, "sigmoid")
        return self.o_proj(attn_output, batch)

    def _image_rope(self, images: ImageRows) -> RopeParams:
        if images.rope_positions is None or self.rope.cos_sin_cache is None:
            return self.rope
        return replace(self.rope, cos_sin_cache=self.rope.cos_sin_cache.gather(0, images.rope_positions))

    def _attend_both_ways(self, images: ImageRows, qkv: Tensor, attn_output: Tensor) -> None:
        """Replace the images' rows of the causal result, if this layer lets them see their image's later rows."""
        two_way = images.two_way
        if two_way is None or not (two_way.in_full_attention or self.params.sliding_window):
            return
        batch = two_way.batch
        if self._window:
            batch = replace(batch, block_tables=batch.window_block_tables)
        params = replace(self.params, is_bidirectional=True)
        output = self.loader.backend.paged_attention(batch, qkv.index_select(0, images.rows), self._kv_cache, params)
        attn_output.index_copy_(0, images.rows, output)
