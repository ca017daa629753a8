"""The SmolLM3 family: Llama with no rope in some layers."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from tokenbus_common.json_types import Json
from tokenbus_worker.backends.interface import RopeParams
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.llama import LayerTypesConfig


class SmolLm3Config(LayerTypesConfig):
    rope_defaults = {"rope_theta": 2e6}

    num_key_value_heads: PositiveInt = 4
    tie_word_embeddings: bool = True
    no_rope_layers: tuple[int, ...]  # Despite its name, this has 1 for a layer with rope, and 0 for one without.
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]

    @classmethod
    def normalize_config(cls, config: Json, rope_overrides: Json) -> Json:
        interval = config.get("no_rope_layer_interval", 4)
        layer_numbers = range(1, config.get("num_hidden_layers", 0) + 1)
        config.setdefault("no_rope_layers", [int(number % interval != 0) for number in layer_numbers])
        has_window = config.get("use_sliding_window") and config.get("sliding_window")
        type_without_rope = "sliding_attention" if has_window else "full_attention"
        has_rope = config["no_rope_layers"][: len(layer_numbers)]
        config.setdefault("layer_types", ["full_attention" if each else type_without_rope for each in has_rope])
        return super().normalize_config(config, rope_overrides)

    @model_validator(mode="after")
    def _check_no_rope_layers(self) -> Self:
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have num_hidden_layers entries")
        return self

    def build_rope(self, loader: WeightLoader, prefix: str, layer_idx: int) -> RopeParams:
        return super().build_rope(loader, prefix, layer_idx) if self.no_rope_layers[layer_idx] else RopeParams()
