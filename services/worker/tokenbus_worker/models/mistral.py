"""The Mistral family: Llama with a sliding window."""

from pydantic import PositiveInt

from tokenbus_worker.models.llama import LlamaConfig


class MistralConfig(LlamaConfig):
    ignored_settings = {"attention_bias", "mlp_bias"}

    num_key_value_heads: PositiveInt = 8
    sliding_window: PositiveInt | None = 4096
    layer_types: tuple[str, ...] = ()  # transformers loads a Mistral that has layer_types as a Ministral.

    def layer_sliding_window(self, layer_idx: int) -> int | None:
        is_full_attention = layer_idx < len(self.layer_types) and self.layer_types[layer_idx] == "full_attention"
        return None if is_full_attention else self.sliding_window
