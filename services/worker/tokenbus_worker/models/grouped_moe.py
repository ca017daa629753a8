"""The MoE that DeepSeek-V3 brought and GLM-4 shares: sigmoid scores, experts in groups, and shared experts."""

from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tokenbus_worker.backends.interface import RoutingParams
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.moe import MoeConfig


class GroupedMoeConfig(MoeConfig):
    num_experts: PositiveInt = Field(validation_alias="n_routed_experts")
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = True
    n_shared_experts: NonNegativeInt = 1
    n_group: PositiveInt
    topk_group: PositiveInt
    routed_scaling_factor: PositiveFloat
    first_k_dense_replace: NonNegativeInt  # So many first layers have a dense MLP.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        group_size, remainder = divmod(self.num_experts, self.n_group)
        if remainder != 0 or group_size < 2:
            raise ValueError("n_group must divide n_routed_experts into groups of two or more")
        if self.topk_group > self.n_group or self.topk_group * group_size < self.num_experts_per_tok:
            raise ValueError("topk_group must be at most n_group, and leave num_experts_per_tok experts to choose")
        return self

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        if layer_idx < self.first_k_dense_replace:
            return super().build_mlp(loader, prefix, layer_idx)
        name = f"{prefix}.mlp"
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        shared_expert = self.build_gated_mlp(loader, f"{name}.shared_experts", shared_size) if shared_size else None
        return self.build_moe(loader, name, shared_expert)

    def routing_params(self, loader: WeightLoader, name: str) -> RoutingParams:
        selection_bias = loader.parameter(f"{name}.gate.e_score_correction_bias", self.num_experts)
        return RoutingParams(
            top_k=self.num_experts_per_tok,
            renormalize=self.norm_topk_prob,
            scoring="sigmoid",
            selection_bias=selection_bias,
            expert_scales=torch.full_like(selection_bias, self.routed_scaling_factor),
            num_groups=self.n_group,
            top_k_groups=self.topk_group,
        )

    def tiny_config(self, vocab_size: int) -> Self:
        return (
            super()
            .tiny_config(vocab_size)
            .model_copy(update={"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0})
        )
