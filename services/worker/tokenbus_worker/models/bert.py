"""The BERT family of encoders, with RoBERTa and XLM-R: for embeddings or, with a classifier, for reranking."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from tokenbus_worker.backends.batch import Batch, Ints
from tokenbus_worker.backends.interface import AttentionParams, HeadConfig, NormParams, RopeParams
from tokenbus_worker.layers.attention import Attention
from tokenbus_worker.layers.interface import CacheSizes, Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import UngatedMLP
from tokenbus_worker.models.config import HiddenAct
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class BertConfig(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    model_type: Literal["bert", "roberta", "xlm-roberta"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    hidden_act: HiddenAct = "gelu"
    layer_norm_eps: float = 1e-12
    pad_token_id: NonNegativeInt = 1  # Only RoBERTa's positions depend on it.
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads != 0:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    def tiny_config(self, vocab_size: int) -> Self:
        """For the kernel self-check, with heads of the same size."""
        head_dim = self.hidden_size // self.num_attention_heads
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 2 * head_dim}
        return self.model_copy(update={**sizes, "intermediate_size": 160, "vocab_size": vocab_size})


@dataclass(frozen=True)
class Classifier:
    """From every sequence's first hidden state to its logit, in fp32. It is too small to need a backend."""

    dense_weight: Tensor
    dense_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor

    @classmethod
    def load(cls, config: BertConfig, loader: WeightLoader) -> "Classifier":
        is_bert = config.model_type == "bert"
        dense, out = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
        size = config.hidden_size
        return cls(
            dense_weight=loader.parameter(f"{dense}.weight", size, size),
            dense_bias=loader.parameter(f"{dense}.bias", size),
            out_weight=loader.parameter(f"{out}.weight", 1, size),
            out_bias=loader.parameter(f"{out}.bias", 1),
        )

    def __call__(self, first_states: Tensor) -> Tensor:
        # Row by row, so that a score has the same bits in any batch.
        return torch.stack([self._logit(state) for state in first_states.float()])

    def _logit(self, state: Tensor) -> Tensor:
        pooled = F.linear(state, self.dense_weight, self.dense_bias).tanh()
        return F.linear(pooled, self.out_weight, self.out_bias)


class Bert:
    """A norm follows every residual addition, where a decoder's comes before the layer."""

    def __init__(self, config: BertConfig, loader: WeightLoader, has_classifier: bool = False) -> None:
        self._config = config
        self._loader = loader
        size = config.hidden_size
        self._words = loader.embedding(WeightSlice.whole("embeddings.word_embeddings", config.vocab_size), size)
        self._positions = loader.replicated("embeddings.position_embeddings", config.max_position_embeddings, size)
        self._token_types = loader.replicated("embeddings.token_type_embeddings", config.type_vocab_size, size)
        self._embedding_norm = self._build_norm("embeddings")
        self._blocks: list[tuple[Layer, NormParams]] = []
        first_attention = None
        for layer_idx in range(config.num_hidden_layers):
            prefix = f"encoder.layer.{layer_idx}"
            # No later step reads a layer's keys and values, so every layer overwrites those of the one before.
            attention = self._build_attention(prefix, kv_source=first_attention)
            first_attention = first_attention or attention
            self._blocks.append((attention, self._build_norm(f"{prefix}.attention.output")))
            self._blocks.append((self._build_mlp(prefix), self._build_norm(f"{prefix}.output")))
        self.classifier = Classifier.load(config, loader) if has_classifier else None

    def allocate(self, cache_sizes: CacheSizes) -> None:
        for layer, _ in self._blocks:
            layer.allocate(cache_sizes)

    def position_ids(self, token_ids: list[int]) -> Ints:
        """RoBERTa counts from its padding token's id plus 1, and passes over that token."""
        if self._config.model_type == "bert":
            return np.arange(len(token_ids))
        is_text = np.array(token_ids) != self._config.pad_token_id
        positions: Ints = is_text.cumsum() * is_text + self._config.pad_token_id
        return positions

    def __call__(self, batch: Batch, position_ids: Tensor, token_type_ids: Tensor) -> Tensor:
        """The last hidden states, as [num_tokens, hidden_size]."""
        backend = self._loader.backend
        embeddings = backend.embed(backend.gather_token_ids(batch), self._words)
        # RoBERTa has one token type, which serves for both texts of a pair.
        backend.add(
            embeddings, backend.embed(token_type_ids.clamp(max=self._config.type_vocab_size - 1), self._token_types)
        )
        hidden_states = backend.norm(embeddings, backend.embed(position_ids, self._positions), self._embedding_norm)
        for layer, norm in self._blocks:
            hidden_states = backend.norm(hidden_states, layer(hidden_states, batch), norm)
        return hidden_states

    def _build_norm(self, prefix: str) -> NormParams:
        size = self._config.hidden_size
        name = f"{prefix}.LayerNorm"
        is_legacy = self._loader.checkpoint.has(f"{name}.gamma")
        weight = self._loader.parameter(f"{name}.gamma" if is_legacy else f"{name}.weight", size)
        bias = self._loader.parameter(f"{name}.beta" if is_legacy else f"{name}.bias", size)
        return NormParams(weight, self._config.layer_norm_eps, bias)

    def _build_attention(self, prefix: str, kv_source: Attention | None) -> Attention:
        size = self._config.hidden_size
        num_heads = self._config.num_attention_heads
        heads = HeadConfig(num_heads=num_heads, num_kv_heads=num_heads, head_dim=size // num_heads)
        qkv = [WeightSlice.whole(f"{prefix}.attention.self.{name}", size) for name in ("query", "key", "value")]
        return Attention(
            self._loader,
            heads,
            qkv_proj=self._loader.column_parallel(qkv, size, bias=True),
            o_proj=self._loader.row_parallel(f"{prefix}.attention.output.dense", size, Shard.whole(size), bias=True),
            rope=RopeParams(),
            params=AttentionParams(scale=heads.head_dim**-0.5, is_bidirectional=True),
            kv_source=kv_source,
        )

    def _build_mlp(self, prefix: str) -> UngatedMLP:
        size = self._config.hidden_size
        intermediate = Shard.whole(self._config.intermediate_size)
        up_proj = WeightSlice.sharded(f"{prefix}.intermediate.dense", intermediate)
        return UngatedMLP(
            up_proj=self._loader.column_parallel([up_proj], size, bias=True),
            down_proj=self._loader.row_parallel(f"{prefix}.output.dense", size, intermediate, bias=True),
            activation=self._config.hidden_act,
        )
