"""The GLM-4 MoE family, from GLM-4.5 on: attention with a partial rope, and DeepSeek-V3's MoE."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from tokenbus_worker.backends.interface import RopeParams
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.grouped_moe import GroupedMoeConfig


class Glm4MoeConfig(GroupedMoeConfig):
    ignored_settings = {"mlp_bias"}
    rope_defaults = {"partial_rotary_factor": 0.5}
    qk_norm_names = ("self_attn.q_norm", "self_attn.k_norm")

    num_key_value_heads: PositiveInt = 8
    rms_norm_eps: float = 1e-5
    use_qk_norm: bool = False
    num_experts: PositiveInt = Field(128, validation_alias="n_routed_experts")
    moe_intermediate_size: PositiveInt = 1408
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    routed_scaling_factor: PositiveFloat = 1.0
    first_k_dense_replace: NonNegativeInt = 1

    def has_o_proj_bias(self) -> bool:
        return False

    def build_rope(self, loader: WeightLoader, prefix: str, layer_idx: int) -> RopeParams:
        if self.use_qk_norm:
            return super().build_rope(loader, prefix, layer_idx)
        return RopeParams(loader.cos_sin_cache(self.rope_parameters, self.head_dim))
