"""Gemma 4's text model, dense or with a MoE beside every MLP.

Full-attention layers have wider heads than sliding-window layers. The last layers may read the KV cache of earlier
ones, and every layer may get an input of its own for every token.
"""

from dataclasses import replace
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import NormParams, RopeParams, RoutingParams
from tokenbus_worker.layers.attention import Attention
from tokenbus_worker.layers.decoder import Decoder, ResidualBlock
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.moe import MlpBesideMoe
from tokenbus_worker.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from tokenbus_worker.models.config import AttentionShards
from tokenbus_worker.models.gemma3 import GemmaConfig
from tokenbus_worker.models.moe import MoeConfig
from tokenbus_worker.weights.sharding import WeightSlice

DEFAULT_ROPES = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class Gemma4Config(GemmaConfig, MoeConfig):
    ignored_settings = {"mlp_bias", "norm_topk_prob", "query_pre_attn_scalar"}
    rope_defaults = {"rope_theta": 1e6, "partial_rotary_factor": 1}
    router_name = "router.proj"

    vocab_size: PositiveInt = 262144
    sliding_window: PositiveInt = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    query_pre_attn_scalar: PositiveFloat = 1  # The trained norms of the queries and keys keep the scores small.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt
    attention_k_eq_v: bool = False  # Whether a full-attention layer's k_proj also gives its values.
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in those layers
    vocab_size_per_layer_input: PositiveInt = 262144
    hidden_size_per_layer_input: NonNegativeInt = 256
    pad_token_id: NonNegativeInt = 0
    num_experts: NonNegativeInt
    num_experts_per_tok: PositiveInt = Field(1, validation_alias="top_k_experts")
    moe_intermediate_size: PositiveInt = 1
    norm_topk_prob: bool = True

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config.setdefault("rope_parameters", DEFAULT_ROPES)
        config = super().normalize_config(config, rope_overrides)
        config["layer_types"] = [*config["layer_types"][:-1], "full_attention"]
        if not config.get("enable_moe_block"):
            config["num_experts"] = 0
        elif not {"top_k_experts", "moe_intermediate_size"} <= config.keys():
            raise ValueError("enable_moe_block needs top_k_experts and moe_intermediate_size")
        if not config.get("attention_k_eq_v"):
            config.pop("num_global_key_value_heads", None)
        if "per_layer_config" in config:
            config |= _global_heads(config)
        config.setdefault("num_global_key_value_heads", config.get("num_key_value_heads", 4))
        return config

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        ropes = (self.rope_parameters, self.local_rope)
        if any(rope.partial_rotary_factor < 1 and rope.rope_type != "proportional" for rope in ropes):
            raise ValueError("in this family only the rope type 'proportional' has a partial_rotary_factor")
        if self.num_attention_heads % self.num_global_key_value_heads != 0 or self.global_head_dim % 2 != 0:
            raise ValueError("num_global_key_value_heads must divide num_attention_heads, and global_head_dim be even")
        if set(self.layer_types[: self.first_shared_layer]) != set(self.layer_types):
            raise ValueError("num_kv_shared_layers leaves a type of layer with no KV cache to read")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be at least vocab_size")
        return self

    @property
    def first_shared_layer(self) -> int:
        return max(0, self.num_hidden_layers - self.num_kv_shared_layers)

    def build(self, loader: WeightLoader) -> Decoder:
        per_layer_embedding = self._build_per_layer_embedding(loader) if self.hidden_size_per_layer_input else None
        kv_sources: dict[str, Attention] = {}  # By layer type, the last layer with a cache of its own.
        blocks = []
        for layer_idx, layer_type in enumerate(self.layer_types):
            prefix = f"model.layers.{layer_idx}"
            layer_blocks = self._layer_config(layer_idx).build_layer(loader, prefix, layer_idx)
            attention = layer_blocks[0].layer
            assert isinstance(attention, Attention)
            if layer_idx < self.first_shared_layer:
                kv_sources[layer_type] = attention
            else:
                attention.kv_source = kv_sources[layer_type]
            if per_layer_embedding:
                layer_blocks.append(self._build_per_layer_input(loader, prefix, layer_idx, per_layer_embedding))
            layer_scalar = loader.parameter(f"{prefix}.layer_scalar", 1).item()
            blocks += [*layer_blocks[:-1], replace(layer_blocks[-1], sum_scale=layer_scalar)]
        embedding_config = replace(self.embedding_config(), per_layer_embedding=per_layer_embedding)
        return Decoder(loader, embedding_config, blocks, self.build_final_norm(loader))

    def _layer_config(self, layer_idx: int) -> Self:
        """This config with one layer's sizes in the usual fields."""
        sizes = {}
        if self.layer_types[layer_idx] == "full_attention":
            sizes = {"head_dim": self.global_head_dim, "num_key_value_heads": self.num_global_key_value_heads}
        if self.use_double_wide_mlp and layer_idx >= self.first_shared_layer:
            sizes["intermediate_size"] = 2 * self.intermediate_size
        return self.model_copy(update=sizes)

    def build_layer(self, loader: WeightLoader, prefix: str, layer_idx: int) -> list[ResidualBlock]:
        attention, feed_forward = super().build_layer(loader, prefix, layer_idx)
        if self.num_experts == 0:
            return [attention, feed_forward]
        assert feed_forward.pre_norm
        router_scale = loader.parameter(f"{prefix}.router.scale", self.hidden_size) * self.hidden_size**-0.5
        both = MlpBesideMoe(
            mlp=feed_forward.layer,
            mlp_pre_norm=feed_forward.pre_norm,
            mlp_post_norm=self.build_norm(loader, f"{prefix}.post_feedforward_layernorm_1"),
            moe=self.build_moe(loader, prefix),
            moe_pre_norm=self.build_norm(loader, f"{prefix}.pre_feedforward_layernorm_2"),
            moe_post_norm=self.build_norm(loader, f"{prefix}.post_feedforward_layernorm_2"),
            router_norm=NormParams(router_scale, self.rms_norm_eps),
        )
        return [attention, ResidualBlock(pre_norm=None, layer=both, post_norm=feed_forward.post_norm)]

    def routing_params(self, loader: WeightLoader, name: str) -> RoutingParams:
        expert_scales = loader.parameter(f"{name}.router.per_expert_scale", self.num_experts)
        return replace(super().routing_params(loader, name), expert_scales=expert_scales)

    def qkv_slices(self, prefix: str, layer_idx: int, shards: AttentionShards) -> list[WeightSlice]:
        q_proj, k_proj, v_proj = super().qkv_slices(prefix, layer_idx, shards)
        if layer_idx >= self.first_shared_layer:
            return [q_proj]
        has_keys_as_values = self.attention_k_eq_v and self.layer_types[layer_idx] == "full_attention"
        return [q_proj, k_proj, k_proj if has_keys_as_values else v_proj]

    def build_rope(self, loader: WeightLoader, prefix: str, layer_idx: int) -> RopeParams:
        q_norm_weight = self.build_norm(loader, f"{prefix}.self_attn.q_norm", self.head_dim).weight
        if layer_idx >= self.first_shared_layer:
            cos_sin_cache = loader.cos_sin_cache(self.layer_rope(layer_idx), self.head_dim)
            return RopeParams(cos_sin_cache, q_norm_weight, epsilon=self.rms_norm_eps)
        return replace(super().build_rope(loader, prefix, layer_idx), v_norm_weight=torch.ones_like(q_norm_weight))

    def _build_per_layer_embedding(self, loader: WeightLoader) -> PerLayerEmbedding:
        width = self.num_hidden_layers * self.hidden_size_per_layer_input
        vocab_shard = loader.shard(self.vocab_size_per_layer_input)
        projection = WeightSlice.whole("model.per_layer_model_projection", width)
        norm = self.build_norm(loader, "model.per_layer_projection_norm", self.hidden_size_per_layer_input)
        return PerLayerEmbedding(
            loader,
            embed_tokens=loader.embedding(WeightSlice.sharded("model.embed_tokens_per_layer", vocab_shard), width),
            vocab_start=vocab_shard.local.start,
            projection=loader.column_parallel([projection], self.hidden_size),
            # The model divides the norm's input by the root of hidden_size, which is the same as this larger epsilon.
            projection_norm=replace(norm, epsilon=norm.epsilon * self.hidden_size),
            pad_token_id=self.pad_token_id,
        )

    def _build_per_layer_input(
        self, loader: WeightLoader, prefix: str, layer_idx: int, embedding: PerLayerEmbedding
    ) -> ResidualBlock:
        size = self.hidden_size_per_layer_input
        gate_proj = WeightSlice.whole(f"{prefix}.per_layer_input_gate", size)
        out_proj = WeightSlice.whole(f"{prefix}.per_layer_projection", self.hidden_size)
        layer = PerLayerInput(
            embedding,
            layer_idx,
            gate_proj=loader.column_parallel([gate_proj], self.hidden_size),
            out_proj=loader.column_parallel([out_proj], size),
            activation=self.hidden_act,
        )
        post_norm = self.build_norm(loader, f"{prefix}.post_per_layer_input_norm")
        return ResidualBlock(pre_norm=None, layer=layer, post_norm=post_norm)

    def tiny_config(self, vocab_size: int) -> Self:
        """Where this model shares its caches, so does the tiny one."""
        tiny = super().tiny_config(vocab_size)
        shared_types = tiny.layer_types if self.num_kv_shared_layers else ()
        sizes = {
            "layer_types": tiny.layer_types + shared_types,
            "num_hidden_layers": tiny.num_hidden_layers + len(shared_types),
            "num_kv_shared_layers": len(shared_types),
            "vocab_size_per_layer_input": vocab_size,
            "query_pre_attn_scalar": self.global_head_dim,  # With random norms, unscaled scores would amplify rounding.
        }
        return tiny.model_copy(update=sizes)


def _global_heads(config: Json) -> Json:
    """The heads of the full-attention layers, from a config that lists its changes layer by layer."""
    changes = {int(layer_idx): change for layer_idx, change in config["per_layer_config"].items() if change}
    full_layers = [idx for idx, layer_type in enumerate(config["layer_types"]) if layer_type == "full_attention"]
    change = changes.get(full_layers[0], {})
    is_uniform = changes == (dict.fromkeys(full_layers, change) if change else {})
    if not is_uniform or not change.keys() <= {"head_dim", "num_key_value_heads"}:
        raise ValueError("per_layer_config may only give all full-attention layers a head_dim and num_key_value_heads")
    return {
        "global_head_dim": change.get("head_dim", config.get("head_dim", 256)),
        "num_global_key_value_heads": change.get("num_key_value_heads", config.get("num_key_value_heads", 4)),
    }
