"""The Qwen2 family: Llama with a bias on `qkv_proj`, and an optional sliding window in the later layers."""

from typing import Literal

from pydantic import PositiveInt

from tokenbus_common.json_types import Json
from tokenbus_worker.models.llama import LayerTypesConfig


class Qwen2Config(LayerTypesConfig):
    ignored_settings = {"attention_bias", "mlp_bias"}

    num_key_value_heads: PositiveInt = 32
    sliding_window: PositiveInt | None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        sliding_window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        config["sliding_window"] = sliding_window

        first_sliding_layer = config.get("max_window_layers", 28)
        layer_types = []
        for layer_idx in range(config.get("num_hidden_layers", 0)):
            is_sliding = bool(sliding_window) and layer_idx >= first_sliding_layer
            layer_types.append("sliding_attention" if is_sliding else "full_attention")
        config.setdefault("layer_types", layer_types)
        return super().normalize_config(config, rope_overrides)

    def has_qkv_bias(self) -> bool:
        return True
