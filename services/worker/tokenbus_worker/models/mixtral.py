"""The Mixtral family: Mistral with an MoE in place of every MLP."""

from pydantic import PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.mistral import MistralConfig
from tokenbus_worker.models.moe import MoeConfig


class MixtralConfig(MoeConfig, MistralConfig):
    ignored_settings = {*MistralConfig.ignored_settings, "layer_types", "norm_topk_prob"}
    rope_defaults = {"rope_theta": 1e6}
    expert_layer_names = ("w1", "w3", "w2")

    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    num_experts_per_tok: PositiveInt = 2
    norm_topk_prob: bool = True

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config = super().normalize_config(config, rope_overrides)
        config.setdefault("num_local_experts", 8)
        config["moe_intermediate_size"] = config.get("intermediate_size")
        return config

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        return self.build_moe(loader, f"{prefix}.block_sparse_moe")
