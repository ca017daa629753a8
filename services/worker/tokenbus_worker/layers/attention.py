"""Attention over the paged cache."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, RopeParams
from tokenbus_worker.layers.interface import CacheTensors, Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader


@dataclass
class Attention(Layer):
    loader: WeightLoader
    heads: HeadConfig
    qkv: Linear  # any outputs past the values are a sigmoid gate on the result
    out: Linear
    rotation: RopeParams
    focus: AttentionParams

    def allocate(self, blocks: int, states: int) -> CacheTensors:
        self._cache = self.loader.backend.allocate_kv_cache(blocks, self.heads, self.loader.kv_cache_dtype)
        return CacheTensors(blocks=self._cache.tensors)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, width = self.loader.backend, (self.heads.num_heads + 2 * self.heads.num_kv_heads) * self.heads.head_dim
        qkv, gate = self.qkv(x, batch), None
        if self.qkv.matrix.out_features > width:
            qkv, gate = qkv[:, :width], qkv[:, width:]
        # All rows are stored before any attends: a sequence may read blocks that another fills in the same step.
        backend.rope_and_cache(batch, qkv, self.rotation, self._cache)
        attended = backend.paged_attention(batch, qkv, self._cache, self.focus)
        return self.out(attended if gate is None else backend.activate(gate, attended, "sigmoid"), batch)
