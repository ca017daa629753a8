"""The Qwen3-MoE family: Qwen3 with an MoE in place of the MLP, in most layers or in all."""

from pydantic import Field, PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.config import default_head_dim
from tokenbus_worker.models.moe import MoeConfig
from tokenbus_worker.models.qwen3 import Qwen3Config


class Qwen3MoeConfig(Qwen3Config, MoeConfig):
    ignored_settings = {*Qwen3Config.ignored_settings, "layer_types"}

    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = Field(default_factory=default_head_dim)
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config.setdefault("num_local_experts", 128)
        config["max_window_layers"] = 0  # In this family, a sliding window applies to every layer.
        return super().normalize_config(config, rope_overrides)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        is_moe_layer = layer_idx not in self.mlp_only_layers and (layer_idx + 1) % self.decoder_sparse_step == 0
        if not is_moe_layer:
            return super().build_mlp(loader, prefix, layer_idx)
        return self.build_moe(loader, f"{prefix}.mlp")
