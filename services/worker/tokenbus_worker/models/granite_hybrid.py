"""Granite 4: layers of Mamba-2 or of attention, a shared MLP, and perhaps experts beside it."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import RopeParams, ScanParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.recurrent import CausalConv1d, Mamba2
from tokenbus_worker.models.granite import GraniteMoeSharedConfig
from tokenbus_worker.models.llama import LayerTypesConfig
from tokenbus_worker.weights.sharding import Shard, WeightSlice

LEGACY_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}
UNLIMITED_TIME_STEPS = ([0, math.inf], [0, {"__float__": "Infinity"}])  # transformers writes the second for the first.


class GraniteHybridConfig(LayerTypesConfig, GraniteMoeSharedConfig):
    layer_types: tuple[Literal["full_attention", "linear_attention"], ...]
    position_embedding_type: str | None = None  # Attention has rope only if this is "rope".
    num_experts: NonNegativeInt = Field(validation_alias="num_local_experts")
    num_experts_per_tok: NonNegativeInt = 2
    shared_intermediate_size: PositiveInt = 1024
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: Literal[1] = 1
    mamba_d_head: PositiveInt
    mamba_d_state: PositiveInt = 256
    mamba_d_conv: Annotated[int, Field(ge=2)] = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        layer_types = config.get("layer_types", ["mamba"] * config.get("num_hidden_layers", 0))
        config["layer_types"] = [LEGACY_LAYER_TYPES.get(layer_type, layer_type) for layer_type in layer_types]
        if config.get("mamba_d_head", "auto") == "auto":
            mamba_size = config.get("mamba_expand", 2) * config.get("hidden_size", 0)
            config["mamba_d_head"] = mamba_size // config.get("mamba_n_heads", 128)
        if list(config.get("time_step_limit", [0, math.inf])) not in UNLIMITED_TIME_STEPS:
            raise ValueError("time_step_limit must be from 0 to infinity")
        return super().normalize_config(config, rope_overrides)

    @model_validator(mode="after")
    def _check_experts_are_used(self) -> Self:
        if self.num_experts and not self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok must be positive in a model with experts")
        return self

    def build_rope(self, loader: WeightLoader, prefix: str, layer_idx: int) -> RopeParams:
        has_rope = self.position_embedding_type == "rope"
        return super().build_rope(loader, prefix, layer_idx) if has_rope else RopeParams()

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        if self.num_experts == 0:
            return self.build_shared_mlp(loader, prefix)
        return super().build_mlp(loader, prefix, layer_idx)

    def build_attention(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        if self.layer_types[layer_idx] == "full_attention":
            return super().build_attention(loader, prefix, layer_idx)
        return self.build_mamba(loader, f"{prefix}.mamba")

    def build_mamba(self, loader: WeightLoader, name: str) -> Mamba2:
        heads, _ = loader.shard_heads(self.mamba_n_heads, self.mamba_n_heads)
        channels = heads.scaled(self.mamba_d_head)
        b_and_c = Shard.whole(2 * self.mamba_d_state)  # All heads share them, so every rank computes them.
        in_proj = WeightSlice.sharded(f"{name}.in_proj", channels, channels, b_and_c, heads)
        conv_channels = WeightSlice.sharded(f"{name}.conv1d", channels, b_and_c)
        params = ScanParams(
            decay_rates=loader.parameter(f"{name}.A_log", heads.size, rows=[heads.local]).exp(),
            dt_bias=loader.parameter(f"{name}.dt_bias", heads.size, rows=[heads.local]),
            skip=loader.parameter(f"{name}.D", heads.size, rows=[heads.local]),
        )
        return Mamba2(
            loader,
            channels,
            in_proj=loader.column_parallel([in_proj], self.hidden_size, bias=self.mamba_proj_bias),
            conv1d=CausalConv1d(loader, conv_channels, self.mamba_d_conv, bias=self.mamba_conv_bias),
            activation=self.hidden_act,
            params=params,
            state_dim=self.mamba_d_state,
            norm=self.build_norm(loader, f"{name}.norm", channels.size),
            out_proj=loader.row_parallel(f"{name}.out_proj", self.hidden_size, channels, bias=self.mamba_proj_bias),
        )
