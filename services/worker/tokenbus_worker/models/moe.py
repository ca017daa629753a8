"""The settings and the layer that the mixture-of-experts (MoE) families share."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MoE
from tokenbus_worker.models.llama import LlamaConfig
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class MoeConfig(LlamaConfig):
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool

    @model_validator(mode="after")
    def _check_num_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than there are experts")
        return self

    def build_moe(self, loader: WeightLoader, name: str, *, gate_name: str, up_name: str, down_name: str) -> MoE:
        """`name` is the MoE module's name in the checkpoint. The other names are relative to an expert."""
        shard = loader.shard(self.moe_intermediate_size)
        gate_up_slices = []
        down_slices = []
        for expert_id in range(self.num_experts):
            expert = f"{name}.experts.{expert_id}"
            gate_proj = WeightSlice.sharded(f"{expert}.{gate_name}", shard)
            up_proj = WeightSlice.sharded(f"{expert}.{up_name}", shard)
            down_proj = WeightSlice.whole(f"{expert}.{down_name}", self.hidden_size)
            gate_up_slices.append([gate_proj, up_proj])
            down_slices.append([down_proj])
        return MoE(
            loader,
            router=loader.replicated(f"{name}.gate", out_features=self.num_experts, in_features=self.hidden_size),
            gate_up_proj=loader.experts(gate_up_slices, Shard.whole(self.hidden_size)),
            down_proj=loader.experts(down_slices, shard),
            activation=self.hidden_act,
            top_k=self.num_experts_per_tok,
            renormalize=self.norm_topk_prob,
        )

    def num_weights(self) -> int:
        """Counts a layer's experts as one wide MLP."""
        dense_config = self.model_copy(update={"intermediate_size": self.num_experts * self.moe_intermediate_size})
        return LlamaConfig.num_weights(dense_config)

    def tiny_config(self, vocab_size: int) -> Self:
        """Every token of the tiny model uses all experts, so that a rounding error cannot change the routing."""
        sizes = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
        return super().tiny_config(vocab_size).model_copy(update=sizes)
