"""The Granite families without recurrent layers: Llama with four multipliers, dense or with a MoE."""

from dataclasses import replace
from typing import Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import NormParams
from tokenbus_worker.layers.decoder import EmbeddingConfig, ResidualBlock
from tokenbus_worker.layers.interface import Layer
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.mlp import MLP
from tokenbus_worker.models.llama import LlamaConfig
from tokenbus_worker.models.moe import MoeConfig
from tokenbus_worker.weights.sharding import WeightSlice


class GraniteConfig(LlamaConfig):
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0  # A divisor.

    def embedding_config(self) -> EmbeddingConfig:
        return replace(super().embedding_config(), embed_scale=self.embedding_multiplier)

    def build_final_norm(self, loader: WeightLoader) -> NormParams:
        """Scaling the LM head's input scales the logits."""
        norm = super().build_final_norm(loader)
        return replace(norm, weight=norm.weight / self.logits_scaling) if loader.has_lm_head else norm

    def build_layer(self, loader: WeightLoader, prefix: str, layer_idx: int) -> list[ResidualBlock]:
        blocks = super().build_layer(loader, prefix, layer_idx)
        return [replace(block, update_scale=self.residual_multiplier) for block in blocks]

    def attention_scale(self) -> float:
        return self.attention_multiplier


class GraniteMoeSharedConfig(GraniteConfig, MoeConfig):
    ignored_settings = {"mlp_bias", "norm_topk_prob"}
    router_name = "router.layer"

    num_experts_per_tok: PositiveInt = 2
    norm_topk_prob: bool = True
    shared_intermediate_size: NonNegativeInt = 0

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config.setdefault("num_local_experts", 8)
        config["moe_intermediate_size"] = config.get("intermediate_size")
        return super().normalize_config(config, rope_overrides)

    def build_mlp(self, loader: WeightLoader, prefix: str, layer_idx: int) -> Layer:
        shared_mlp = self.build_shared_mlp(loader, prefix) if self.shared_intermediate_size else None
        return self.build_moe(loader, f"{prefix}.block_sparse_moe", shared_mlp)

    def build_shared_mlp(self, loader: WeightLoader, prefix: str) -> MLP:
        name = f"{prefix}.shared_mlp"
        if loader.checkpoint.has(f"{name}.gate_proj.weight"):  # A GGUF file has the gate and the up layer apart.
            return self.build_gated_mlp(loader, name, self.shared_intermediate_size)
        shard = loader.shard(self.shared_intermediate_size)
        input_linear = WeightSlice.sharded(f"{name}.input_linear", shard, shard)
        return MLP(
            gate_up_proj=loader.column_parallel([input_linear], self.hidden_size),
            down_proj=loader.row_parallel(f"{name}.output_linear", self.hidden_size, shard),
            activation=self.hidden_act,
        )

    def tiny_config(self, vocab_size: int) -> Self:
        shared_size = min(self.shared_intermediate_size, 160)
        return super().tiny_config(vocab_size).model_copy(update={"shared_intermediate_size": shared_size})


class GraniteMoeConfig(GraniteMoeSharedConfig):
    ignored_settings = {*GraniteMoeSharedConfig.ignored_settings, "shared_intermediate_size"}
