"""What the mixtures of experts share."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MoE
from tokenbus_worker.models.llama import Llama
from tokenbus_worker.weights.sharding import Shard, WeightSlice


class Mixture(Llama):
    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than there are experts")
        return self

    def experts(self, loader: WeightLoader, name: str, gate: str, up: str, down: str) -> MoE:
        inner, width = loader.shard(self.moe_intermediate_size), self.hidden_size
        names = [f"{name}.experts.{index}" for index in range(self.num_experts)]
        ups = [[WeightSlice.of(f"{each}.{gate}", inner), WeightSlice.of(f"{each}.{up}", inner)] for each in names]
        return MoE(
            loader,
            loader.replicated(f"{name}.gate", self.num_experts, width),
            loader.experts(ups, Shard(width, range(width))),
            loader.experts([[WeightSlice.whole(f"{each}.{down}", width)] for each in names], inner),
            self.hidden_act,
            self.num_experts_per_tok,
            self.norm_topk_prob,
        )

    def num_weights(self) -> int:
        as_dense = self.model_copy(update={"intermediate_size": self.num_experts * self.moe_intermediate_size})
        return Llama.num_weights(as_dense)

    def tiny_config(self, vocabulary: int) -> Self:
        """All its experts are chosen, so that rounding decides nothing."""
        sizes = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
        return super().tiny_config(vocabulary).model_copy(update=sizes)
