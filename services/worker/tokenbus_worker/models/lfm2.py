"""The LFM2 family: a hybrid of short gated convolutions and attention layers."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.layers.decoder import ResidualBlock
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.recurrent import CausalConv1d, ShortConv
from tokenbus_worker.models.llama import LayerTypesConfig
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class Lfm2Config(LayerTypesConfig):
    ignored_settings = {"attention_bias", "mlp_bias", "hidden_act"}
    rope_defaults = {"rope_theta": 1e6}
    final_norm_name = "model.embedding_norm"
    o_proj_name = "self_attn.out_proj"
    down_proj_name = "feed_forward.w2"
    qk_norm_names = ("self_attn.q_layernorm", "self_attn.k_layernorm")

    num_key_value_heads: PositiveInt = 8
    tie_word_embeddings: bool = True
    rms_norm_eps: float = Field(1e-5, validation_alias="norm_eps")
    layer_types: tuple[Literal["full_attention", "conv"], ...]
    conv_bias: bool = False
    conv_L_cache: Annotated[int, Field(ge=2)] = 3  # The convolution's kernel size.

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config["intermediate_size"] = _intermediate_size(config)
        if "tie_embedding" in config:
            config["tie_word_embeddings"] = config["tie_embedding"]

        all_layers = range(config.get("num_hidden_layers", 0))
        attention_layers = config.get("full_attn_idxs", all_layers)
        layer_types = ["full_attention" if layer_idx in attention_layers else "conv" for layer_idx in all_layers]
        config.setdefault("layer_types", layer_types)
        return super().normalize_config(config, rope_overrides)

    def build_layer(self, loader: WeightLoader, prefix: str, layer_idx: int) -> list[ResidualBlock]:
        operator_norm = self.build_norm(loader, f"{prefix}.operator_norm")
        operator = self.build_attention(loader, prefix, layer_idx)
        ffn_norm = self.build_norm(loader, f"{prefix}.ffn_norm")
        feed_forward = self.build_mlp(loader, prefix, layer_idx)
        return [ResidualBlock(operator_norm, operator), ResidualBlock(ffn_norm, feed_forward)]

    def build_attention(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        if self.layer_types[layer_idx] == "full_attention":
            return super().build_attention(loader, prefix, layer_idx)
        return self.build_short_conv(loader, f"{prefix}.conv")

    def build_short_conv(self, loader: WeightLoader, name: str) -> ShortConv:
        shard = loader.shard(self.hidden_size)
        in_proj = WeightSlice.sharded(f"{name}.in_proj", shard, shard, shard)
        conv_channels = WeightSlice.sharded(f"{name}.conv", shard)
        return ShortConv(
            in_proj=loader.column_parallel([in_proj], self.hidden_size, bias=self.conv_bias),
            conv=CausalConv1d(loader, conv_channels, self.conv_L_cache, bias=self.conv_bias),
            out_proj=loader.row_parallel(f"{name}.out_proj", self.hidden_size, shard, bias=self.conv_bias),
        )

    def gate_up_slices(self, prefix: str, shard: Shard) -> list[WeightSlice]:
        return [
            WeightSlice.sharded(f"{prefix}.feed_forward.w1", shard),
            WeightSlice.sharded(f"{prefix}.feed_forward.w3", shard),
        ]


def _intermediate_size(config: Json) -> int:
    """The MLP's actual size, which transformers derives from the configured one."""
    size: int = config["block_ff_dim"] if "block_ff_dim" in config else config.get("intermediate_size", 0)
    if not config.get("block_auto_adjust_ff_dim", True):
        return size
    size = int(2 * size / 3)
    multiplier = config.get("block_ffn_dim_multiplier", 1)
    if not multiplier:
        return size
    size = int(multiplier * size)
    multiple_of: int = config.get("block_multiple_of", 256)
    return round_up(size, multiple_of)
