"""Qwen3.5-MoE's text model: Qwen3.5 with a MoE in every layer, whose shared expert has a sigmoid gate."""

from typing import Self

from pydantic import PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.moe import SIGMOID_GATE, Router
from tokenbus_worker.models.moe import MoeConfig
from tokenbus_worker.models.qwen3_5 import Qwen35Config


class Qwen35MoeConfig(Qwen35Config, MoeConfig):
    ignored_settings = {*Qwen35Config.ignored_settings, "norm_topk_prob"}

    num_key_value_heads: PositiveInt = 2
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    norm_topk_prob: bool = True

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config.setdefault("num_local_experts", 256)
        config.setdefault("intermediate_size", 1)  # No layer has a dense MLP.
        return super().normalize_config(config, rope_overrides)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        name = f"{prefix}.mlp"
        shared_expert = self.build_gated_mlp(loader, f"{name}.shared_expert", self.shared_expert_intermediate_size)
        moe = self.build_moe(loader, name, shared_expert)
        moe.shared_expert_gate = Router(
            loader,
            f"{name}.shared_expert_gate",
            num_experts=1,
            hidden_size=self.hidden_size,
            params=SIGMOID_GATE,
            bias=False,
        )
        return moe

    def tiny_config(self, vocab_size: int) -> Self:
        return super().tiny_config(vocab_size).model_copy(update={"shared_expert_intermediate_size": 48})
