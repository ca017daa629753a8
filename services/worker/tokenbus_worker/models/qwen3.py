"""The Qwen3 family: Qwen2 with an RMSNorm over every query head and key head, in place of the bias."""

from pydantic import PositiveInt

from tokenbus_worker.models.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config):
    ignored_settings = {"mlp_bias"}
    qk_norm_names = ("self_attn.q_norm", "self_attn.k_norm")

    head_dim: PositiveInt = 128

    def has_qkv_bias(self) -> bool:
        return self.attention_bias
