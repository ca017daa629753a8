"""The Qwen2 family: Llama with biases on queries, keys and values, and perhaps a window in its later layers."""

from typing import Literal

from pydantic import PositiveInt

from tokenbus_worker.backends.interface import AttentionParams
from tokenbus_worker.models.config import Json
from tokenbus_worker.models.llama import Layered


class Qwen2(Layered):
    unread = {"attention_bias", "mlp_bias"}

    num_key_value_heads: PositiveInt = 32
    sliding_window: PositiveInt | None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]

    @classmethod
    def respell(cls, fields: Json, rope_flags: Json) -> Json:
        window = fields.get("sliding_window", 4096) if fields.get("use_sliding_window") else None
        types = [
            "sliding_attention" if window and index >= fields.get("max_window_layers", 28) else "full_attention"
            for index in range(fields.get("num_hidden_layers", 0))
        ]
        return {"layer_types": types, **super().respell(fields, rope_flags), "sliding_window": window}

    def qkv_bias(self) -> bool:
        return True

    def focus(self, index: int) -> AttentionParams:
        return AttentionParams(
            self.head_dim**-0.5, self.sliding_window if self.layer_types[index] == "sliding_attention" else None
        )
