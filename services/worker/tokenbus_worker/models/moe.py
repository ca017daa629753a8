"""The settings and the layer that the mixture-of-experts (MoE) families share."""

from dataclasses import replace
from typing import ClassVar, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from tokenbus_worker.backends.interface import Activation, RoutingParams
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MLP
from tokenbus_worker.layers.moe import ExpertLinear, MoE, Router
from tokenbus_worker.models.llama import LlamaConfig
from tokenbus_worker.weights.expert_lora import ExpertStack
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class MoeConfig(LlamaConfig):
    """In the methods, `name` is the MoE module's name in the checkpoint."""

    router_name: ClassVar[str] = "gate"
    expert_layer_names: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")
    has_moe_bias: ClassVar[bool] = False  # in the router and in the experts
    interleaves_gate_and_up: ClassVar[bool] = False  # in the features of transformers' `gate_up_proj`

    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool

    @model_validator(mode="after")
    def _check_num_experts(self) -> Self:
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is more than there are experts")
        return self

    def build_moe(self, loader: WeightLoader, name: str, shared_expert: MLP | None = None) -> MoE:
        gate_name, up_name, down_name = self.expert_layer_names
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
        gate_up_stack, down_stack = self._expert_stacks(f"{name}.experts", shard)
        router_name = f"{name}.{self.router_name}"
        routing = self.routing_params(loader, name)
        adds_down_bias = self.has_moe_bias and loader.parallel_group.rank == 0  # The sum must contain it only once.
        if shared_expert:
            shared_expert.down_proj = replace(shared_expert.down_proj, reduce_group=None)
        return MoE(
            loader,
            router=Router(loader, router_name, self.num_experts, self.hidden_size, routing, bias=self.has_moe_bias),
            gate_up_proj=ExpertLinear(loader, gate_up_stack, gate_up_slices, bias=self.has_moe_bias),
            down_proj=ExpertLinear(loader, down_stack, down_slices, bias=adds_down_bias),
            activation=self.expert_activation(),
            shared_expert=shared_expert,
        )

    def _expert_stacks(self, module: str, shard: Shard) -> tuple[ExpertStack, ExpertStack]:
        """transformers' `gate_up_proj` and `down_proj`. `shard` is of the experts' intermediate features."""
        gate_up = WeightSlice.sharded(f"{module}.gate_up_proj", shard, shard)
        if self.interleaves_gate_and_up:
            pairs = shard.scaled(2).local
            gate_up = replace(gate_up, rows=[pairs[0::2], pairs[1::2]])
        down = WeightSlice.whole(f"{module}.down_proj", self.hidden_size)
        return (
            ExpertStack(gate_up, Shard.whole(self.hidden_size), self.num_experts),
            ExpertStack(down, shard, self.num_experts),
        )

    def routing_params(self, loader: WeightLoader, name: str) -> RoutingParams:
        return RoutingParams(top_k=self.num_experts_per_tok, renormalize=self.norm_topk_prob)

    def expert_activation(self) -> Activation:
        return self.hidden_act

    def num_weights(self) -> int:
        """Counts a layer's experts as one wide MLP."""
        mlp_size = self.num_experts * self.moe_intermediate_size or self.intermediate_size
        return LlamaConfig.num_weights(self.model_copy(update={"intermediate_size": mlp_size}))

    def tiny_config(self, vocab_size: int) -> Self:
        """Every token of the tiny model uses all experts, so that a rounding error cannot change the routing."""
        num_experts = min(self.num_experts, 3)
        sizes = {"num_experts": num_experts, "num_experts_per_tok": num_experts, "moe_intermediate_size": 48}
        return super().tiny_config(vocab_size).model_copy(update=sizes)
