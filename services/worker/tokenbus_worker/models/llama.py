"""The Llama family. Most other families subclass it and override a method or two.

In the methods, `prefix` is a decoder layer's name in the checkpoint, such as "model.layers.3".
"""

from typing import ClassVar, Self

from pydantic import PositiveInt, model_validator

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import AttentionParams, NormParams, RopeParams
from tokenbus_worker.layers.attention import Attention
from tokenbus_worker.layers.decoder import Decoder, EmbeddingConfig, ResidualBlock
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MLP
from tokenbus_worker.layers.rope import DynamicNtkRope, LongRope, RopeConfig
from tokenbus_worker.models.config import AttentionShards, DecoderConfig, HiddenAct, merge_rope_parameters
from tokenbus_worker.weights.sharding import Shard, WeightSlice

ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention")


class LlamaConfig(DecoderConfig):
    # A family supports a partial_rotary_factor only if these defaults have one.
    rope_defaults: ClassVar[Json] = {}

    # The names of weights in the checkpoint. All but the first are relative to a decoder layer.
    final_norm_name: ClassVar[str] = "model.norm"
    o_proj_name: ClassVar[str] = "self_attn.o_proj"
    down_proj_name: ClassVar[str] = "mlp.down_proj"
    qk_norm_names: ClassVar[tuple[str, str] | None] = None  # RMSNorms over every query head and every key head.

    hidden_act: HiddenAct = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: RopeConfig

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        rope = config.get("rope_scaling") or config.get("rope_parameters", {})
        config["rope_parameters"] = merge_rope_parameters(
            config, rope=rope, defaults=cls.rope_defaults, overrides=rope_overrides
        )
        return config

    @model_validator(mode="after")
    def _check_partial_rotary_factor(self) -> Self:
        if self.rope_parameters.partial_rotary_factor < 1 and "partial_rotary_factor" not in self.rope_defaults:
            raise ValueError("this family has no partial_rotary_factor")
        return self

    @property
    def rope_depends_on_length(self) -> bool:
        ropes = map(self.layer_rope, range(self.num_hidden_layers))
        return any(isinstance(rope, DynamicNtkRope | LongRope) for rope in ropes)

    def build(self, loader: WeightLoader) -> Decoder:
        blocks = []
        for layer_idx in range(self.num_hidden_layers):
            blocks += self.build_layer(loader, f"model.layers.{layer_idx}", layer_idx)
        return Decoder(loader, self.embedding_config(), blocks, self.build_final_norm(loader))

    def build_final_norm(self, loader: WeightLoader) -> NormParams:
        return self.build_norm(loader, self.final_norm_name)

    def embedding_config(self) -> EmbeddingConfig:
        return EmbeddingConfig(
            vocab_size=self.vocab_size, hidden_size=self.hidden_size, tie_word_embeddings=self.tie_word_embeddings
        )

    def build_layer(self, loader: WeightLoader, prefix: str, layer_idx: int) -> list[ResidualBlock]:
        input_layernorm = self.build_norm(loader, f"{prefix}.input_layernorm")
        self_attn = self.build_attention(loader, prefix, layer_idx)
        post_attention_layernorm = self.build_norm(loader, f"{prefix}.post_attention_layernorm")
        mlp = self.build_mlp(loader, prefix, layer_idx)
        return [ResidualBlock(input_layernorm, self_attn), ResidualBlock(post_attention_layernorm, mlp)]

    def build_norm(self, loader: WeightLoader, name: str, size: int | None = None) -> NormParams:
        """An RMSNorm over `size` features, which is `hidden_size` by default."""
        weight = loader.parameter(f"{name}.weight", size or self.hidden_size)
        return NormParams(weight, self.rms_norm_eps)

    def build_attention(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        """The layer that mixes tokens. A hybrid family returns a recurrent layer for some values of `layer_idx`."""
        shards = self.shard_attention(loader)
        qkv_slices = self.qkv_slices(prefix, layer_idx, shards)
        qkv_proj = loader.column_parallel(qkv_slices, self.hidden_size, bias=self.has_qkv_bias())
        o_proj_name = f"{prefix}.{self.o_proj_name}"
        o_proj = loader.row_parallel(o_proj_name, self.hidden_size, shards.q, bias=self.has_o_proj_bias())
        rope = self.build_rope(loader, prefix, layer_idx)
        params = self.attention_params(loader, prefix, layer_idx)
        return Attention(loader, shards.heads, qkv_proj=qkv_proj, o_proj=o_proj, rope=rope, params=params)

    def qkv_slices(self, prefix: str, layer_idx: int, shards: AttentionShards) -> list[WeightSlice]:
        """The stored layers that are fused into `qkv_proj`."""
        return [
            WeightSlice.sharded(f"{prefix}.self_attn.q_proj", shards.q),
            WeightSlice.sharded(f"{prefix}.self_attn.k_proj", shards.kv),
            WeightSlice.sharded(f"{prefix}.self_attn.v_proj", shards.kv),
        ]

    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    def has_o_proj_bias(self) -> bool:
        return self.attention_bias

    def attention_params(self, loader: WeightLoader, prefix: str, layer_idx: int) -> AttentionParams:
        return AttentionParams(self.attention_scale(), self.layer_sliding_window(layer_idx))

    def attention_scale(self) -> float:
        return float(self.head_dim**-0.5)

    def layer_sliding_window(self, layer_idx: int) -> int | None:
        return None

    def layer_rope(self, layer_idx: int) -> RopeConfig:
        return self.rope_parameters

    def build_rope(self, loader: WeightLoader, prefix: str, layer_idx: int) -> RopeParams:
        """The rope kernel also applies the query and key norms, so their weights are among its parameters."""
        cos_sin_cache = loader.cos_sin_cache(self.layer_rope(layer_idx), self.head_dim)
        if self.qk_norm_names is None:
            return RopeParams(cos_sin_cache)
        q_norm_name, k_norm_name = self.qk_norm_names
        q_norm = self.build_norm(loader, f"{prefix}.{q_norm_name}", self.head_dim)
        k_norm = self.build_norm(loader, f"{prefix}.{k_norm_name}", self.head_dim)
        return RopeParams(cos_sin_cache, q_norm.weight, k_norm.weight, self.rms_norm_eps)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        shard = loader.shard(self.intermediate_size)
        gate_up_proj = loader.column_parallel(self.gate_up_slices(prefix, shard), self.hidden_size, bias=self.mlp_bias)
        down_proj = loader.row_parallel(f"{prefix}.{self.down_proj_name}", self.hidden_size, shard, bias=self.mlp_bias)
        return MLP(gate_up_proj=gate_up_proj, down_proj=down_proj, activation=self.hidden_act)

    def build_gated_mlp(self, loader: WeightLoader, name: str, intermediate_size: int) -> MLP:
        """An MLP without biases whose layers have the usual names, such as a shared expert."""
        shard = loader.shard(intermediate_size)
        gate_up = [WeightSlice.sharded(f"{name}.gate_proj", shard), WeightSlice.sharded(f"{name}.up_proj", shard)]
        return MLP(
            gate_up_proj=loader.column_parallel(gate_up, self.hidden_size),
            down_proj=loader.row_parallel(f"{name}.down_proj", self.hidden_size, shard),
            activation=self.hidden_act,
        )

    def gate_up_slices(self, prefix: str, shard: Shard) -> list[WeightSlice]:
        """The stored layers that are fused into `gate_up_proj`."""
        return [
            WeightSlice.sharded(f"{prefix}.mlp.gate_proj", shard),
            WeightSlice.sharded(f"{prefix}.mlp.up_proj", shard),
        ]


class LayerTypesConfig(LlamaConfig):
    """The base of the families whose `layer_types` give every layer full attention, a sliding window or a state."""

    layer_types: tuple[str, ...]
    sliding_window: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def recurrent(self) -> bool:
        return any(layer_type not in ATTENTION_LAYER_TYPES for layer_type in self.layer_types)

    @property
    def has_attention(self) -> bool:
        return any(layer_type in ATTENTION_LAYER_TYPES for layer_type in self.layer_types)

    def layer_sliding_window(self, layer_idx: int) -> int | None:
        return self.sliding_window if self.layer_types[layer_idx] == "sliding_attention" else None

    def tiny_config(self, vocab_size: int) -> Self:
        """The tiny model has one layer of every type."""
        layer_types = tuple(sorted(set(self.layer_types)))
        layers = {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}
        return super().tiny_config(vocab_size).model_copy(update=layers)
