"""The LFM2 family: short gated convolutions, with attention in some layers."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from tokenbus_worker.backends.interface import NormParams, RopeParams
from tokenbus_worker.layers.decoder import ResidualBlock
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.recurrent import Convolution, GatedConvolution
from tokenbus_worker.models.config import Json
from tokenbus_worker.models.llama import Layered
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class Lfm2(Layered):
    unread = {"attention_bias", "mlp_bias", "hidden_act"}
    usual_rope = {"rope_theta": 1e6}

    num_key_value_heads: PositiveInt = 8
    tie_word_embeddings: bool = True
    rms_norm_eps: float = Field(1e-5, validation_alias="norm_eps")
    layer_types: tuple[Literal["full_attention", "conv"], ...]
    conv_bias: bool = False
    conv_L_cache: Annotated[int, Field(ge=2)] = 3

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        inner: int = fields["block_ff_dim"] if "block_ff_dim" in fields else fields.get("intermediate_size", 0)
        layers = fields.get("num_hidden_layers", 0)
        if fields.get("block_auto_adjust_ff_dim", True):
            inner, unit = int(2 * inner / 3), fields.get("block_multiple_of", 256)
            if multiplier := fields.get("block_ffn_dim_multiplier", 1):
                inner = -(-int(multiplier * inner) // unit) * unit
        attending = fields.get("full_attn_idxs", range(layers))
        return {
            "layer_types": ["full_attention" if index in attending else "conv" for index in range(layers)],
            **super().respell(fields, rope_flags),
            "intermediate_size": inner,
            "tie_word_embeddings": fields.get("tie_embedding", fields.get("tie_word_embeddings", True)),
        }

    def layer(self, loader: WeightLoader, name: str, index: int) -> list[ResidualBlock]:
        return [
            ResidualBlock(self.norm(loader, f"{name}.operator_norm"), self.mixer(loader, name, index)),
            ResidualBlock(self.norm(loader, f"{name}.ffn_norm"), self.mlp(loader, name, index)),
        ]

    def last_norm(self, loader: WeightLoader) -> NormParams:
        return self.norm(loader, "model.embedding_norm")

    def mixer(self, loader: WeightLoader, name: str, index: int) -> Layer:
        if self.layer_types[index] == "full_attention":
            return super().mixer(loader, name, index)
        width, own = self.hidden_size, loader.shard(self.hidden_size)
        return GatedConvolution(
            loader.column_parallel([WeightSlice.of(f"{name}.conv.in_proj", own, own, own)], width, self.conv_bias),
            Convolution(loader, WeightSlice.of(f"{name}.conv.conv", own), self.conv_L_cache, self.conv_bias),
            loader.row_parallel(f"{name}.conv.out_proj", width, own, self.conv_bias),
        )

    def out_name(self, name: str) -> str:
        return f"{name}.out_proj"

    def rotation(self, loader: WeightLoader, name: str, index: int) -> RopeParams:
        return self.normed_rotation(loader, self.rope_parameters, name + ".{}_layernorm")

    def mlp_parts(self, name: str, inner: Shard) -> tuple[list[WeightSlice], str]:
        return [
            WeightSlice.of(f"{name}.feed_forward.{each}", inner) for each in ("w1", "w3")
        ], f"{name}.feed_forward.w2"
