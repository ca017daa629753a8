"""The Mistral family: Llama with a sliding window."""

from pydantic import PositiveInt

from tokenbus_worker.backends.interface import AttentionParams
from tokenbus_worker.models.llama import Llama


class Mistral(Llama):
    unread = {"attention_bias", "mlp_bias"}

    num_key_value_heads: PositiveInt = 8
    sliding_window: PositiveInt | None = 4096
    layer_types: tuple[str, ...] = ()  # with these, transformers takes it for a Ministral

    def focus(self, index: int) -> AttentionParams:
        full = self.layer_types[index : index + 1] == ("full_attention",)
        return AttentionParams(self.head_dim**-0.5, None if full else self.sliding_window)
