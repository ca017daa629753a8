"""The Ministral 3 family: Mistral with queries that grow with the position, past the length that it was trained on."""

from dataclasses import replace
from functools import lru_cache

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import RopeParams
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.mistral import MistralConfig

DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3Config(MistralConfig):
    ignored_settings = {*MistralConfig.ignored_settings, "layer_types"}

    head_dim: PositiveInt = 128
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None
    llama_4_scaling_beta: NonNegativeFloat
    original_max_position_embeddings: PositiveInt

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        config.setdefault("rope_parameters", DEFAULT_ROPE)
        config = super().normalize_config(config, rope_overrides)
        rope = config["rope_parameters"]
        config["llama_4_scaling_beta"] = rope.get("llama_4_scaling_beta")
        config["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
        return config

    def build_rope(self, loader: WeightLoader, prefix: str, layer_idx: int) -> RopeParams:
        q_scales = _query_scales(
            self.llama_4_scaling_beta, self.original_max_position_embeddings, loader.max_seq_len, loader.device.place
        )
        return replace(super().build_rope(loader, prefix, layer_idx), q_scales=q_scales)


@lru_cache(maxsize=1)  # The layers share one table.
def _query_scales(beta: float, original_length: int, max_seq_len: int, device: torch.device) -> Tensor:
    num_lengths_passed = torch.arange(max_seq_len, device=device) // original_length
    return 1 + beta * torch.log1p(num_lengths_passed.float())
