"""Qwen3.5's text model: a hybrid of Gated DeltaNet layers and attention layers with an output gate."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import DeltaNetParams, NormParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.recurrent import CausalConv1d, GatedDeltaNet
from tokenbus_worker.models.config import AttentionShards, periodic_layer_types
from tokenbus_worker.models.llama import LayerTypesConfig
from tokenbus_worker.weights.sharding import WeightSlice


class Qwen35Config(LayerTypesConfig):
    ignored_settings = {"mlp_bias"}
    # For text, the three axes of the model's M-RoPE have the same position, so it is an ordinary partial rope.
    rope_defaults = {"partial_rotary_factor": 0.25}
    qk_norm_names = ("self_attn.q_norm", "self_attn.k_norm")

    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = 256
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...]
    linear_conv_kernel_dim: Annotated[int, Field(ge=2)] = 4
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        interval = config.get("full_attention_interval", 4)
        layer_types = periodic_layer_types(config, full_attention_interval=interval, other_type="linear_attention")
        config.setdefault("layer_types", layer_types)
        return super().normalize_config(config, rope_overrides)

    @model_validator(mode="after")
    def _check_linear_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads != 0:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    def build_norm(self, loader: WeightLoader, name: str, size: int | None = None) -> NormParams:
        """The checkpoint stores a norm's weight minus 1."""
        stored = super().build_norm(loader, name, size)
        return NormParams(1 + stored.weight, self.rms_norm_eps)

    def qkv_slices(self, prefix: str, layer_idx: int, shards: AttentionShards) -> list[WeightSlice]:
        """The stored q_proj has [query | gate] for every head, but `Attention` takes [q | k | v | gate]."""
        q_proj, k_proj, v_proj = super().qkv_slices(prefix, layer_idx, shards)
        head_dim = self.head_dim
        q_and_gate = shards.q.scaled(2)
        head_starts = q_and_gate.local[:: 2 * head_dim]
        query_rows = [range(start, start + head_dim) for start in head_starts]
        gate_rows = [range(start + head_dim, start + 2 * head_dim) for start in head_starts]
        queries = WeightSlice(q_proj.name, q_and_gate.size, query_rows)
        gates = WeightSlice(q_proj.name, q_and_gate.size, gate_rows)
        return [queries, k_proj, v_proj, gates]

    def build_attention(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        if self.layer_types[layer_idx] == "full_attention":
            return super().build_attention(loader, prefix, layer_idx)
        return self.build_linear_attention(loader, f"{prefix}.linear_attn")

    def build_linear_attention(self, loader: WeightLoader, name: str) -> GatedDeltaNet:
        # Several value heads share a key head, just as query heads share a KV head in grouped-query attention.
        value_heads, key_heads = loader.shard_heads(self.linear_num_value_heads, self.linear_num_key_heads)
        qk_shard = key_heads.scaled(self.linear_key_head_dim)
        v_shard = value_heads.scaled(self.linear_value_head_dim)

        a_log = loader.parameter(f"{name}.A_log", value_heads.size, rows=[value_heads.local])
        dt_bias = loader.parameter(f"{name}.dt_bias", value_heads.size, rows=[value_heads.local])
        in_proj_qkv = WeightSlice.sharded(f"{name}.in_proj_qkv", qk_shard, qk_shard, v_shard)
        in_proj_z = WeightSlice.sharded(f"{name}.in_proj_z", v_shard)
        in_proj_b = WeightSlice.sharded(f"{name}.in_proj_b", value_heads)
        in_proj_a = WeightSlice.sharded(f"{name}.in_proj_a", value_heads)
        conv_channels = WeightSlice.sharded(f"{name}.conv1d", qk_shard, qk_shard, v_shard)
        return GatedDeltaNet(
            loader,
            in_proj_qkvz=loader.column_parallel([in_proj_qkv, in_proj_z], self.hidden_size),
            in_proj_ba=loader.column_parallel([in_proj_b, in_proj_a], self.hidden_size),
            conv1d=CausalConv1d(loader, conv_channels, self.linear_conv_kernel_dim, bias=False),
            activation=self.hidden_act,
            params=DeltaNetParams(num_key_heads=len(key_heads.local), decay_rates=a_log.exp(), dt_bias=dt_bias),
            key_head_dim=self.linear_key_head_dim,
            value_head_dim=self.linear_value_head_dim,
            # Unlike the model's other norms, this norm stores its weight with no offset.
            norm=super().build_norm(loader, f"{name}.norm", self.linear_value_head_dim),
            out_proj=loader.row_parallel(f"{name}.out_proj", self.hidden_size, v_shard),
        )
