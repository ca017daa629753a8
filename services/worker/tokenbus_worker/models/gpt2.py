"""The GPT-2 family: learned position embeddings, LayerNorm, and linear layers that are stored transposed."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import AttentionParams, NormParams, RopeParams
from tokenbus_worker.layers.attention import Attention
from tokenbus_worker.layers.decoder import Decoder, EmbeddingConfig, ResidualBlock
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import UngatedMLP
from tokenbus_worker.models.config import DecoderConfig, HiddenAct
from tokenbus_worker.weights.sharding import WeightSlice

SETTING_ALIASES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
}


class Gpt2Config(DecoderConfig):
    ignored_settings = {"intermediate_size", "num_key_value_heads", "head_dim"}

    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool = True
    activation_function: HiddenAct = "gelu_tanh"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: Literal[False] = False

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        if rope_overrides:
            raise ValueError("GPT-2 has no rope for --rope-scaling or --rope-factor to stretch")
        config.pop("num_key_value_heads", None)  # `DecoderConfig` fills in a null here, even for an ignored setting.
        config = {SETTING_ALIASES.get(name, name): value for name, value in config.items()}
        config.setdefault("intermediate_size", 4 * config.get("hidden_size", 0))
        return config

    def build(self, loader: WeightLoader) -> Decoder:
        loader = replace(loader, transposed=not loader.checkpoint.is_output_major)
        embedding_config = EmbeddingConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            tie_word_embeddings=self.tie_word_embeddings,
            embed_tokens_name="transformer.wte",
            embed_positions=loader.replicated("transformer.wpe", self.max_position_embeddings, self.hidden_size),
        )
        blocks = []
        for layer_idx in range(self.num_hidden_layers):
            blocks += self.build_layer(loader, f"transformer.h.{layer_idx}", layer_idx)
        final_norm = self.build_norm(loader, "transformer.ln_f")
        return Decoder(loader, embedding_config, blocks, final_norm)

    def build_layer(self, loader: WeightLoader, prefix: str, layer_idx: int) -> list[ResidualBlock]:
        attn = self.build_attention(loader, prefix, layer_idx)
        mlp = self.build_mlp(loader, prefix)
        ln_1 = self.build_norm(loader, f"{prefix}.ln_1")
        ln_2 = self.build_norm(loader, f"{prefix}.ln_2")
        return [ResidualBlock(ln_1, attn), ResidualBlock(ln_2, mlp)]

    def build_norm(self, loader: WeightLoader, name: str) -> NormParams:
        weight = loader.parameter(f"{name}.weight", self.hidden_size)
        bias = loader.parameter(f"{name}.bias", self.hidden_size)
        return NormParams(weight, self.layer_norm_epsilon, bias)

    def build_attention(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Attention:
        scale = self.head_dim**-0.5 if self.scale_attn_weights else 1.0
        if self.scale_attn_by_inverse_layer_idx:
            scale /= layer_idx + 1
        shards = self.shard_attention(loader)
        c_attn = WeightSlice.sharded(f"{prefix}.attn.c_attn", shards.q, shards.kv, shards.kv)
        return Attention(
            loader,
            shards.heads,
            qkv_proj=loader.column_parallel([c_attn], self.hidden_size, bias=True),
            o_proj=loader.row_parallel(f"{prefix}.attn.c_proj", self.hidden_size, shards.q, bias=True),
            rope=RopeParams(cos_sin_cache=None),
            params=AttentionParams(scale),
        )

    def build_mlp(self, loader: WeightLoader, prefix: str) -> UngatedMLP:
        shard = loader.shard(self.intermediate_size)
        c_fc = WeightSlice.sharded(f"{prefix}.mlp.c_fc", shard)
        return UngatedMLP(
            up_proj=loader.column_parallel([c_fc], self.hidden_size, bias=True),
            down_proj=loader.row_parallel(f"{prefix}.mlp.c_proj", self.hidden_size, shard, bias=True),
            activation=self.activation_function,
        )
