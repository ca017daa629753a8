"""Attention over the paged cache."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Focus, Heads, Rotation
from tokenbus_worker.layers.interface import Layer, Memory
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import Loader


@dataclass
class Attention(Layer):
    loader: Loader
    heads: Heads
    qkv: Linear  # any outputs past the values are a sigmoid gate on the result
    out: Linear
    rotation: Rotation
    focus: Focus

    def allocate(self, blocks: int, states: int) -> Memory:
        self._cache = self.loader.backend.cache(blocks, self.heads, self.loader.kv_type)
        return Memory(blocks=self._cache.tensors)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, width = self.loader.backend, (self.heads.queries + 2 * self.heads.kv) * self.heads.size
        qkv, gate = self.qkv(x, batch), None
        if self.qkv.matrix.outputs > width:
            qkv, gate = qkv[:, :width], qkv[:, width:]
        # All rows are stored before any attends: a sequence may read blocks that another fills in the same step.
        backend.rotate_and_store(batch, qkv, self.rotation, self._cache)
        attended = backend.attend(batch, qkv, self._cache, self.focus)
        return self.out(attended if gate is None else backend.activate(gate, attended, "sigmoid"), batch)
