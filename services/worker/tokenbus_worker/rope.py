"""The angles of rotary position embeddings."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError

Parameters = dict[str, Any]


def _llama3(frequencies: Tensor, parameters: Parameters) -> Tensor:
    """Slow waves are stretched by the factor, fast ones are kept, and those between are blended."""
    turns = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / parameters["factor"], frequencies, kept)


KINDS: dict[str, Callable[[Tensor, Parameters], Tensor]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, parameters: frequencies / parameters["factor"],
    "llama3": _llama3,
}


def rope_angles(parameters: Parameters, head_size: int, positions: int) -> Tensor:
    """[position, cosines | sines]"""
    kind = parameters.get("rope_type", "default")
    if kind not in KINDS:
        raise FatalError(f"config.json asks for the rope type {kind}; supported are {', '.join(KINDS)}")
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise FatalError("config.json sets partial_rotary_factor, which is not supported")
    frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size)
    angles = torch.arange(positions)[:, None] * KINDS[kind](frequencies, parameters)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
