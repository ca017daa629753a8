"""The Llama family, of which most others change a method or two."""

from typing import ClassVar, Self

from pydantic import model_validator

from tokenbus_worker.backends.interface import AttentionParams, NormParams, RopeParams
from tokenbus_worker.layers.attention import Attention
from tokenbus_worker.layers.decoder import Decoder, EmbeddingConfig, ResidualBlock
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MLP
from tokenbus_worker.layers.rope import Rope
from tokenbus_worker.models.config import DecoderConfig, Json, NamedActivation, gather_rope
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class Llama(DecoderConfig):
    usual_rope: ClassVar[Json] = {}  # a family that names a partial_rotary_factor here can have one

    hidden_act: NamedActivation = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rope

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        given = fields.get("rope_scaling") or fields.get("rope_parameters", {})
        return {**fields, "rope_parameters": gather_rope(fields, given, cls.usual_rope, rope_flags)}

    @model_validator(mode="after")
    def _whole_rope(self) -> Self:
        if self.rope_parameters.partial_rotary_factor < 1 and "partial_rotary_factor" not in self.usual_rope:
            raise ValueError("this family has no partial_rotary_factor")
        return self

    def build(self, loader: WeightLoader) -> Decoder:
        layers = (self.layer(loader, f"model.layers.{index}", index) for index in range(self.num_hidden_layers))
        return Decoder(loader, self.ends(), [branch for layer in layers for branch in layer], self.last_norm(loader))

    def ends(self) -> EmbeddingConfig:
        return EmbeddingConfig(self.vocab_size, self.hidden_size, self.tie_word_embeddings)

    def layer(self, loader: WeightLoader, name: str, index: int) -> list[ResidualBlock]:
        return [
            ResidualBlock(self.norm(loader, f"{name}.input_layernorm"), self.mixer(loader, name, index)),
            ResidualBlock(self.norm(loader, f"{name}.post_attention_layernorm"), self.mlp(loader, name, index)),
        ]

    def norm(self, loader: WeightLoader, name: str, width: int | None = None) -> NormParams:
        return NormParams(loader.parameter(f"{name}.weight", width or self.hidden_size), self.rms_norm_eps)

    def last_norm(self, loader: WeightLoader) -> NormParams:
        return self.norm(loader, "model.norm")

    def mixer(self, loader: WeightLoader, name: str, index: int) -> Layer:
        name, (heads, queries, kv) = f"{name}.self_attn", self.share_heads(loader)
        qkv = loader.column_parallel(self.qkv_parts(name, queries, kv), self.hidden_size, self.qkv_bias())
        out = loader.row_parallel(self.out_name(name), self.hidden_size, queries, self.attention_bias)
        return Attention(loader, heads, qkv, out, self.rotation(loader, name, index), self.focus(index))

    def qkv_parts(self, name: str, queries: Shard, kv: Shard) -> list[WeightSlice]:
        return [
            WeightSlice.of(f"{name}.q_proj", queries),
            WeightSlice.of(f"{name}.k_proj", kv),
            WeightSlice.of(f"{name}.v_proj", kv),
        ]

    def qkv_bias(self) -> bool:
        return self.attention_bias

    def out_name(self, name: str) -> str:
        return f"{name}.o_proj"

    def rotation(self, loader: WeightLoader, name: str, index: int) -> RopeParams:
        return RopeParams(loader.cos_sin_cache(self.rope_parameters, self.head_dim))

    def normed_rotation(self, loader: WeightLoader, rope: Rope, pattern: str) -> RopeParams:
        """With an RMSNorm over each query head and key head, named by the pattern with a q and a k."""
        query, key = (self.norm(loader, pattern.format(each), self.head_dim).weight for each in "qk")
        return RopeParams(loader.cos_sin_cache(rope, self.head_dim), query, key, self.rms_norm_eps)

    def focus(self, index: int) -> AttentionParams:
        return AttentionParams(self.head_dim**-0.5)

    def mlp(self, loader: WeightLoader, name: str, index: int) -> Layer:
        inner = loader.shard(self.intermediate_size)
        ups, down = self.mlp_parts(name, inner)
        up = loader.column_parallel(ups, self.hidden_size, self.mlp_bias)
        return MLP(up, loader.row_parallel(down, self.hidden_size, inner, self.mlp_bias), self.hidden_act)

    def mlp_parts(self, name: str, inner: Shard) -> tuple[list[WeightSlice], str]:
        """Those of [gate | up], and the name of the way down."""
        return [WeightSlice.of(f"{name}.mlp.{each}_proj", inner) for each in ("gate", "up")], f"{name}.mlp.down_proj"


class Layered(Llama):
    """A Llama whose layers are of several types."""

    layer_types: tuple[str, ...]

    @model_validator(mode="after")
    def _a_type_for_each(self) -> Self:
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def recurrent(self) -> bool:
        return not set(self.layer_types) <= {"full_attention", "sliding_attention"}

    def tiny_config(self, vocabulary: int) -> Self:
        types = tuple(sorted(set(self.layer_types)))
        return (
            super().tiny_config(vocabulary).model_copy(update={"layer_types": types, "num_hidden_layers": len(types)})
        )
