"""The GPT-2 family: learned positions, LayerNorm, and matrices that are stored transposed."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from tokenbus_worker.backends.interface import AttentionParams, NormParams, RopeParams
from tokenbus_worker.layers.attention import Attention
from tokenbus_worker.layers.decoder import Decoder, EmbeddingConfig, ResidualBlock
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MLP
from tokenbus_worker.models.config import DecoderConfig, Json, NamedActivation
from tokenbus_worker.weights.sharding import WeightSlice

NAMES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}


class Gpt2(DecoderConfig):
    unread = {"intermediate_size", "num_key_value_heads", "head_dim"}

    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool = True
    activation_function: NamedActivation = "gelu_tanh"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        if rope_flags:
            raise ValueError("GPT-2 has no rope for --rope-scaling or --rope-factor to stretch")
        fields = {NAMES.get(name, name): value for name, value in fields.items() if name != "num_key_value_heads"}
        return {"intermediate_size": 4 * fields.get("hidden_size", 0), **fields}

    def build(self, loader: WeightLoader) -> Decoder:
        loader, width = replace(loader, transposed=True), self.hidden_size
        positions = loader.replicated("transformer.wpe", self.max_position_embeddings, width)
        ends = EmbeddingConfig(self.vocab_size, width, self.tie_word_embeddings, "transformer.wte", positions=positions)
        branches = [branch for index in range(self.num_hidden_layers) for branch in self.layer(loader, index)]
        return Decoder(loader, ends, branches, self.norm(loader, "transformer.ln_f"))

    def layer(self, loader: WeightLoader, index: int) -> list[ResidualBlock]:
        name, width = f"transformer.h.{index}", self.hidden_size
        (heads, queries, kv), inner = self.share_heads(loader), loader.shard(self.intermediate_size)
        scale = self.head_dim**-0.5 if self.scale_attn_weights else 1
        focus = AttentionParams(scale / (index + 1 if self.scale_attn_by_inverse_layer_idx else 1))
        qkv = loader.column_parallel([WeightSlice.of(f"{name}.attn.c_attn", queries, kv, kv)], width, bias=True)
        out = loader.row_parallel(f"{name}.attn.c_proj", width, queries, bias=True)
        up = loader.column_parallel([WeightSlice.of(f"{name}.mlp.c_fc", inner)], width, bias=True)
        down = loader.row_parallel(f"{name}.mlp.c_proj", width, inner, bias=True)
        return [
            ResidualBlock(self.norm(loader, f"{name}.ln_1"), Attention(loader, heads, qkv, out, RopeParams(), focus)),
            ResidualBlock(self.norm(loader, f"{name}.ln_2"), MLP(up, down, self.activation_function)),
        ]

    def norm(self, loader: WeightLoader, name: str) -> NormParams:
        weight, bias = (loader.parameter(f"{name}.{each}", self.hidden_size) for each in ("weight", "bias"))
        return NormParams(weight, self.layer_norm_epsilon, bias)
