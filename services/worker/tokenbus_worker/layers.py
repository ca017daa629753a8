"""The layers that the model families share. They touch tensors only through the backend and the ranks."""

from abc import abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.backends.interface import Cache, Heads, Rotation
from tokenbus_worker.batch import Batch
from tokenbus_worker.config import Config
from tokenbus_worker.loader import Loader, Split


class Norm:
    def __init__(self, loader: Loader, name: str, config: Config) -> None:
        self._backend, self._weight, self._epsilon = (
            loader.backend,
            loader.vector(name, config.hidden_size),
            config.rms_norm_eps,
        )

    def __call__(self, residual: Tensor, update: Tensor | None) -> Tensor:
        return self._backend.norm(residual, update, self._weight, self._epsilon)


class Attention:
    def __init__(self, loader: Loader, name: str, config: Config, rotation: Rotation) -> None:
        own_queries, own_kv = loader.ranks.share_heads(config.num_attention_heads, config.num_key_value_heads)
        queries = Split(config.num_attention_heads, own_queries).times(config.head_dim)
        kv = Split(config.num_key_value_heads, own_kv).times(config.head_dim)
        self.heads = Heads(len(own_queries), len(own_kv), config.head_dim)
        self._backend, self._ranks, self._rotation = loader.backend, loader.ranks, rotation
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self._qkv = loader.by_outputs(parts, config.hidden_size, config.attention_bias)
        self._out = loader.by_inputs(f"{name}.o_proj", config.hidden_size, queries, config.attention_bias)

    def __call__(self, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        qkv = self._backend.linear(x, self._qkv)
        # All rows are stored before any attends: a sequence may read blocks that another fills in the same step.
        self._backend.rotate_and_store(batch, qkv, self._rotation, cache)
        attended = self._backend.attend(batch, qkv, cache, self.heads.size**-0.5)
        return self._ranks.sum(self._backend.linear(attended, self._out))


class GatedMlp:
    def __init__(self, loader: Loader, name: str, config: Config, bias: bool) -> None:
        inner = loader.split(config.intermediate_size)
        self._backend, self._ranks = loader.backend, loader.ranks
        self._gate_up = loader.by_outputs(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, config.hidden_size, bias
        )
        self._down = loader.by_inputs(f"{name}.down_proj", config.hidden_size, inner, bias)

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

    def __init__(self, loader: Loader, config: Config, layers: list[Layer]) -> None:
        self.config, self._layers = config, layers
        self._backend, self._ranks = loader.backend, loader.ranks
        self._tokens = loader.split(config.vocab_size)
        self._embedding = loader.by_outputs({"model.embed_tokens": self._tokens}, config.hidden_size)
        self._norm = Norm(loader, "model.norm", config)
        tied = config.tie_word_embeddings and not loader.checkpoint.differ(
            "lm_head.weight", "model.embed_tokens.weight"
        )
        self._head = self._embedding if tied else loader.by_outputs({"lm_head": self._tokens}, config.hidden_size)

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


class Family(Config):
    """A config that can put its model together."""

    @abstractmethod
    def build(self, loader: Loader) -> Decoder: ...
