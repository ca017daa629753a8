"""The kinds of rotary position embedding, each with its parameters as config.json has them."""

import math
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, Field, PositiveFloat
from torch import Tensor


class _Unscaled(BaseModel):
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Annotated[float, Field(ge=1, le=1)] = 1

    def scale(self, frequencies: Tensor) -> Tensor:
        return frequencies

    def angles(self, head_size: int, positions: int) -> Tensor:
        """[position, cosines | sines]"""
        frequencies = 1 / self.rope_theta ** (torch.arange(0, head_size, 2) / head_size)
        angles = torch.arange(positions)[:, None] * self.scale(frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


class Default(_Unscaled):
    rope_type: Literal["default"]


class Linear(_Unscaled):
    rope_type: Literal["linear"]
    factor: PositiveFloat

    def scale(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


class Llama3(_Unscaled):
    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: int

    def scale(self, frequencies: Tensor) -> Tensor:
        """Slow waves are stretched by the factor, fast ones are kept, and those between are blended."""
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


Rope = Annotated[Default | Linear | Llama3, Field(discriminator="rope_type")]
