"""The kinds of rotary position embedding, each with its parameters as config.json has them.

Where transformers lets a kind depend on the length so far, the longest sequence of the server stands for that length:
a key in the cache must not change with the request that reads it.
"""

import math
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor

from tokenbus_common.errors import FatalError


class _Unscaled(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_theta: Annotated[float, Field(gt=1)] = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1

    def scale(self, frequencies: Tensor, longest: int) -> Tensor:
        return frequencies

    def amplitude(self) -> float:
        return 1

    def angles(self, head_size: int, longest: int) -> Tensor:
        """[position, cosines | sines]"""
        width = int(head_size * self.partial_rotary_factor)
        frequencies = 1 / self.rope_theta ** (torch.arange(0, width, 2) / width)
        angles = torch.arange(longest)[:, None] * self.scale(frequencies, longest)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude()


class Default(_Unscaled):
    rope_type: Literal["default"]


class Linear(_Unscaled):
    rope_type: Literal["linear"]
    factor: PositiveFloat

    def scale(self, frequencies: Tensor, longest: int) -> Tensor:
        return frequencies / self.factor


class Dynamic(_Unscaled):
    rope_type: Literal["dynamic"]
    factor: PositiveFloat
    max_position_embeddings: PositiveInt

    def scale(self, frequencies: Tensor, longest: int) -> Tensor:
        """The base grows, so that the slowest wave is stretched in full and the fastest not at all."""
        stretch = 1 + self.factor * max(0, longest / self.max_position_embeddings - 1)
        return frequencies / stretch ** torch.linspace(0, 1, len(frequencies))


class Llama3(_Unscaled):
    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt

    def scale(self, frequencies: Tensor, longest: int) -> Tensor:
        """Slow waves are stretched by the factor, fast ones are kept, and those between are blended."""
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return torch.lerp(frequencies / self.factor, frequencies, kept)


class _Amplified(_Unscaled):
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: Annotated[int, Field(gt=1)]

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class Yarn(_Amplified):
    rope_type: Literal["yarn"]
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def scale(self, frequencies: Tensor, longest: int) -> Tensor:
        """Blends by a wave's index, between those that turn beta_fast and beta_slow times in the original context."""
        count, radians = len(frequencies), self.original_max_position_embeddings / (2 * math.pi)
        low, high = (count * math.log(radians / turns, self.rope_theta) for turns in (self.beta_fast, self.beta_slow))
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * count - 1)
        stretched = ((torch.arange(count) - low) / (high - low or 0.001)).clamp(0, 1)
        return torch.lerp(frequencies, frequencies / self.stretch, stretched)

    def amplitude(self) -> float:
        growth = 0.1 * math.log(max(1, self.stretch))
        above, below = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else (1, 0)
        return self.attention_factor or (1 + growth * above) / (1 + growth * below)


class LongRope(_Amplified):
    rope_type: Literal["longrope"]
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]

    def scale(self, frequencies: Tensor, longest: int) -> Tensor:
        factors = self.long_factor if longest > self.original_max_position_embeddings else self.short_factor
        if len(factors) != len(frequencies):
            raise FatalError(f"the short_factor and long_factor in config.json must have {len(frequencies)} entries")
        return frequencies / torch.tensor(factors)

    def amplitude(self) -> float:
        growth = math.log(max(1, self.stretch), self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + growth)


Rope = Annotated[Default | Linear | Dynamic | Llama3 | Yarn | LongRope, Field(discriminator="rope_type")]
