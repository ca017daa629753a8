"""The layers that the model families share. They touch tensors only through the backend and the ranks."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Cache, Heads, Rotation
from tokenbus_worker.batch import Batch
from tokenbus_worker.loader import Loader, Split


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    epsilon: float


class Norm:
    def __init__(self, loader: Loader, name: str, shape: Shape) -> None:
        self._backend, self._weight, self._epsilon = loader.backend, loader.vector(name, shape.hidden), shape.epsilon

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self._backend.norm(residual, update, self._weight, self._epsilon)


class Attention:
    def __init__(self, loader: Loader, name: str, shape: Shape, rotation: Rotation, bias: bool) -> None:
        if shape.heads % shape.kv_heads:
            raise FatalError(
                f"config.json has {shape.heads} attention heads, no multiple of its {shape.kv_heads} KV heads"
            )
        own_queries, own_kv = loader.ranks.share_heads(shape.heads, shape.kv_heads)
        queries = Split(shape.heads, own_queries).times(shape.head_size)
        kv = Split(shape.kv_heads, own_kv).times(shape.head_size)
        self.heads = Heads(len(own_queries), len(own_kv), shape.head_size)
        self._backend, self._ranks, self._rotation = loader.backend, loader.ranks, rotation
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self._qkv = loader.by_outputs(parts, shape.hidden, bias)
        self._out = loader.by_inputs(f"{name}.o_proj", shape.hidden, queries, bias)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        qkv = self._backend.linear(x, self._qkv)
        # All rows are stored before any attends: a sequence may read blocks that another fills in the same step.
        self._backend.rotate_and_store(batch, qkv, self._rotation, cache)
        attended = self._backend.attend(batch, qkv, cache, self.heads.size**-0.5)
        return self._ranks.sum(self._backend.linear(attended, self._out))


class GatedMlp:
    def __init__(self, loader: Loader, name: str, shape: Shape, bias: bool) -> None:
        inner = loader.split(shape.intermediate)
        self._backend, self._ranks = loader.backend, loader.ranks
        self._gate_up = loader.by_outputs({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, shape.hidden, bias)
        self._down = loader.by_inputs(f"{name}.down_proj", shape.hidden, inner, bias)

    def __call__(self, x: Tensor) -> Tensor:
        activated = self._backend.activate(self._backend.linear(x, self._gate_up))
        return self._ranks.sum(self._backend.linear(activated, self._down))


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMlp


class Decoder:
    """Embedding, pre-norm layers, and the output head."""

    def __init__(self, loader: Loader, shape: Shape, layers: list[Layer], tied: bool) -> None:
        self.shape, self._layers = shape, layers
        self._backend, self._ranks = loader.backend, loader.ranks
        self._tokens = loader.split(shape.vocabulary)
        self._embedding = loader.by_outputs({"model.embed_tokens": self._tokens}, shape.hidden)
        self._norm = Norm(loader, "model.norm", shape)
        self._head = self._embedding if tied else loader.by_outputs({"lm_head": self._tokens}, shape.hidden)

    def caches(self, blocks: int) -> list[Cache]:
        return [self._backend.cache(blocks, layer.attention.heads) for layer in self._layers]

    def __call__(self, batch: Batch, caches: list[Cache]) -> Tensor:
        residual = self._ranks.sum(self._backend.embed(batch, self._embedding, self._tokens.own.start))
        update = None  # each norm adds the last one to the residual
        for layer, cache in zip(self._layers, caches, strict=True):
            update = layer.attention(layer.attention_norm(residual, update), batch, cache)
            update = layer.mlp(layer.mlp_norm(residual, update))
        return self._norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ranks.join_columns(self._backend.logits(hidden, self._head), self._tokens.size)
