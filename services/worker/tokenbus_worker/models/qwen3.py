"""The Qwen3 family: Llama with an RMSNorm over each query head and key head."""

from typing import Any

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Rotation
from tokenbus_worker.layers import Decoder
from tokenbus_worker.loader import Loader
from tokenbus_worker.models import llama


def build(config: Any, loader: Loader) -> Decoder:
    if "sliding_attention" in config.layer_types:
        raise FatalError("config.json asks for sliding_attention layers, which are not supported")

    def with_head_norms(rotation: Rotation, name: str) -> Rotation:
        query_scale, key_scale = (loader.vector(f"{name}.{each}_norm", config.head_dim) for each in "qk")
        return Rotation(rotation.angles, query_scale, key_scale, config.rms_norm_eps)

    return llama.build(config, loader, with_head_norms)
