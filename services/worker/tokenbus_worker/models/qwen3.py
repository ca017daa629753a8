"""The Qwen3 family: Qwen2 with an RMSNorm over each query head and key head in place of the biases."""

from pydantic import PositiveInt

from tokenbus_worker.backends.interface import RopeParams
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    unread = {"mlp_bias"}

    head_dim: PositiveInt = 128

    def qkv_bias(self) -> bool:
        return self.attention_bias

    def rotation(self, loader: WeightLoader, name: str, index: int) -> RopeParams:
        return self.normed_rotation(loader, self.rope_parameters, name + ".{}_norm")
