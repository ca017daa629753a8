"""Gemma 4's per-layer inputs: a token has a small further embedding for every decoder layer."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import Activation, Matrix, NormParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.linear import Linear
from tokenbus_worker.layers.loader import WeightLoader


@dataclass
class PerLayerEmbedding:
    """The inputs of all layers: the sum of a lookup and of a projection of the token's ordinary embedding."""

    loader: WeightLoader
    embed_tokens: Matrix  # This rank's shard of the vocabulary.
    vocab_start: int
    projection: Linear
    projection_norm: NormParams  # An RMSNorm over every layer's part.
    pad_token_id: int  # An image's rows look this token up.

    def compute(self, token_ids: Tensor, embeddings: Tensor, batch: Batch) -> None:
        """Must be called at the start of every forward pass."""
        backend = self.loader.backend
        size = len(self.projection_norm.weight)
        if batch.images:
            token_ids = token_ids.index_fill(0, batch.images.rows, self.pad_token_id)
        looked_up = backend.embed(token_ids, self.embed_tokens, self.vocab_start, scale=size**0.5)
        looked_up = self.loader.parallel_group.all_reduce(looked_up)
        projected = backend.concat([self.projection(embeddings, batch)])
        normed = backend.norm(projected.view(-1, size), None, self.projection_norm).view(looked_up.shape)
        backend.add(looked_up, normed, sum_scale=0.5**0.5)
        self._inputs = looked_up.split(size, dim=1)

    def __getitem__(self, layer_idx: int) -> Tensor:
        inputs: Tensor = self._inputs[layer_idx]
        return inputs


@dataclass
class PerLayerInput(Layer):
    """Gates one layer's input by the hidden states. Every rank computes all of it."""

    embedding: PerLayerEmbedding
    layer_idx: int
    gate_proj: Linear
    out_proj: Linear
    activation: Activation

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        gate = self.gate_proj(hidden_states, batch)
        gated = self.gate_proj.backend.activate(gate, self.embedding[self.layer_idx], self.activation)
        return self.out_proj(gated, batch)
