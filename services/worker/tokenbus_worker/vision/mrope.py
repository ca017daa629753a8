"""Qwen's multimodal rope (M-RoPE), which gives a token a position on each of three axes: time, row and column.

Text has one position on all three. An image takes as many positions as its longer side has tokens.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tokenbus_common.images.config import VisionConfig
from tokenbus_common.protocol.images import PromptImage
from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.devices.interface import Device

NUM_AXES = 3
DEFAULT_SECTIONS = {"qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10], "qwen3_5_moe": [11, 11, 10]}


@dataclass(frozen=True)
class MRope:
    axes: Tensor  # [rotary_dim]: the axis that turns each entry of a row of rope's table, which is [cos | sin]

    @classmethod
    def of(cls, vision: VisionConfig, rotary_dim: int, device: Device) -> "MRope":
        """The frequencies take turns among the axes, until each of the last two has had its section."""
        text_config = vision.config["text_config"]
        rope = text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
        sections = rope.get("mrope_section") or DEFAULT_SECTIONS[vision.config["model_type"]]
        axes = np.zeros(rotary_dim // 2, np.int64)
        for axis in (1, 2):
            axes[axis : NUM_AXES * sections[axis] : NUM_AXES] = axis
        return cls(device.upload(np.tile(axes, 2)))


def rope_offset(images: list[PromptImage], position: int) -> int:
    """For text from this position up to the next image: its rope position, less its position."""
    return sum(max(image.grid) - image.num_tokens for image in images if image.end <= position)


def rope_positions(images: list[PromptImage], positions: Ints) -> Ints:
    """[position, axis]"""
    result = np.repeat(positions[:, None], NUM_AXES, axis=1)
    for image in images:
        is_inside = (positions >= image.start) & (positions < image.end)
        rows, columns = np.divmod(positions[is_inside] - image.start, image.grid[1])
        first = image.start + rope_offset(images, image.start)
        result[is_inside] = first + np.stack([np.zeros_like(rows), rows, columns], axis=1)
        result[positions >= image.end] += max(image.grid) - image.num_tokens
    return result
