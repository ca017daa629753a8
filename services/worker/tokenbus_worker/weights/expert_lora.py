"""How peft stores LoRA on stacked experts, which it targets through `target_parameters`."""

from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.weights.sharding import Shard, WeightSlice


@dataclass(frozen=True)
class ExpertStack:
    """A parameter in which transformers keeps one layer of all experts, whatever the checkpoint's layout."""

    weight_slice: WeightSlice  # of one expert's matrix, under a name such as "model.layers.0.mlp.experts.down_proj"
    in_shard: Shard
    num_experts: int

    def wrapper_names(self) -> list[str]:
        """Where peft may have put the LoRA weights.

        Its keys name the module and not the parameter. With both parameters targeted, the wrapper of `down_proj`
        holds that of `gate_up_proj` as its `base_layer`. With one, only the shapes tell which it is.
        """
        module, _, parameter = self.weight_slice.name.rpartition(".")
        return [f"{module}.base_layer", module] if parameter == "gate_up_proj" else [module]

    def fits(self, lora_a: Tensor, lora_b: Tensor) -> bool:
        if lora_a.dim() != 2 or lora_a.numel() == 0:
            return False
        total_rank, in_features = lora_a.shape
        return (
            total_rank % self.num_experts == 0
            and in_features == self.in_shard.size
            and lora_b.shape == (self.weight_slice.out_features, total_rank)
        )

    def split(self, lora_a: Tensor, lora_b: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Every expert's `lora_a` and `lora_b`. The two tensors order experts and LoRA ranks in opposite ways."""
        a_by_expert = lora_a.chunk(self.num_experts)  # from [num_experts * lora_rank, in_features]
        return [
            (expert_a, lora_b[:, expert_id :: self.num_experts])  # from [out_features, lora_rank * num_experts]
            for expert_id, expert_a in enumerate(a_by_expert)
        ]
