"""The Qwen3-MoE family: Qwen3 with a mixture of experts in most layers or all."""

from pydantic import Field, PositiveInt

from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.config import Json
from tokenbus_worker.models.moe import Mixture
from tokenbus_worker.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3, Mixture):
    unread = {*Qwen3.unread, "layer_types"}

    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt = Field(default_factory=lambda fields: fields["hidden_size"] // fields["num_attention_heads"])
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        return super().respell({"num_local_experts": 128, **fields, "max_window_layers": 0}, rope_flags)

    def mlp(self, loader: WeightLoader, name: str, index: int) -> Layer:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return super().mlp(loader, name, index)
        return self.experts(loader, f"{name}.mlp", "gate_proj", "up_proj", "down_proj")
