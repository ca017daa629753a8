"""The gpt-oss family: attention sinks, a sliding window in every other layer, and experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import SWIGLU_OAI_ALPHA, SWIGLU_OAI_LIMIT, Activation, AttentionParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.config import periodic_layer_types
from tokenbus_worker.models.llama import LayerTypesConfig
from tokenbus_worker.models.moe import MoeConfig

DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(LayerTypesConfig, MoeConfig):
    ignored_settings = {"mlp_bias", "hidden_act", "norm_topk_prob"}
    rope_defaults = {"rope_theta": 150000.0}
    router_name = "router"
    has_moe_bias = True
    interleaves_gate_and_up = True

    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 64
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: PositiveInt | None = 128
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]
    num_experts_per_tok: PositiveInt = 4
    norm_topk_prob: bool = True
    # The kernels have these two built in.
    swiglu_alpha: Annotated[float, Field(ge=SWIGLU_OAI_ALPHA, le=SWIGLU_OAI_ALPHA)] = SWIGLU_OAI_ALPHA
    swiglu_limit: Annotated[float, Field(ge=SWIGLU_OAI_LIMIT, le=SWIGLU_OAI_LIMIT)] = SWIGLU_OAI_LIMIT

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config.setdefault("rope_parameters", DEFAULT_ROPE)
        config.setdefault("num_local_experts", 128)
        config["moe_intermediate_size"] = config.get("intermediate_size")
        layer_types = periodic_layer_types(config, full_attention_interval=2, other_type="sliding_attention")
        config.setdefault("layer_types", layer_types)
        return super().normalize_config(config, rope_overrides)

    def attention_params(self, loader: WeightLoader, prefix: str, layer_idx: int) -> AttentionParams:
        heads, _ = loader.shard_heads(self.num_attention_heads, self.num_key_value_heads)
        sinks = loader.parameter(f"{prefix}.self_attn.sinks", heads.size, rows=[heads.local])
        return replace(super().attention_params(loader, prefix, layer_idx), sinks=sinks)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        return self.build_moe(loader, f"{prefix}.mlp")

    def expert_activation(self) -> Activation:
        return "swiglu_oai"
