"""The Qwen3 family: Llama with an RMSNorm over each query head and key head."""

from typing import Literal

from pydantic import PositiveInt

from tokenbus_worker.backends.interface import Rotation
from tokenbus_worker.layers import Attention
from tokenbus_worker.loader import Loader
from tokenbus_worker.models.llama import Llama


class Qwen3(Llama):
    head_dim: PositiveInt = 128
    use_sliding_window: Literal[False] = False
    layer_types: tuple[Literal["full_attention"], ...] = ()

    def attention(self, loader: Loader, name: str, rotation: Rotation) -> Attention:
        query_scale, key_scale = (loader.vector(f"{name}.{each}_norm", self.head_dim) for each in "qk")
        return Attention(loader, name, self, Rotation(rotation.angles, query_scale, key_scale, self.rms_norm_eps))
