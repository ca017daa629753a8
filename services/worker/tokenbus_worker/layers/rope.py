"""The types of rotary position embedding (rope), with their parameters as config.json names them.

transformers lets some types depend on a sequence's current length. tokenbus uses the server's `max_seq_len` for that
length, because a cached key must not depend on the request that reads it.
"""

import math
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt
from torch import Tensor

from tokenbus_common.errors import FatalError

YARN_MSCALE_SLOPE = 0.1  # From the YaRN paper: the attention factor is 1 + 0.1 * ln(factor).
YARN_MIN_RAMP_WIDTH = 0.001  # transformers uses this width for a ramp that would have none.


class _BaseRope(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_theta: Annotated[float, Field(gt=1)] = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1

    def cos_sin_cache(self, head_dim: int, max_seq_len: int) -> Tensor:
        """[max_seq_len, rotary_dim], where a row is [cos | sin]."""
        rotary_dim = self.rotary_dim(head_dim)
        inv_freq = 1 / self.rope_theta ** (torch.arange(0, rotary_dim, 2) / rotary_dim)
        angles = torch.arange(max_seq_len)[:, None] * self.scale_inv_freq(inv_freq, max_seq_len)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.attention_scaling()

    def rotary_dim(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor)

    def scale_inv_freq(self, inv_freq: Tensor, max_seq_len: int) -> Tensor:
        """Takes and gives [rotary_dim / 2] in radians per position, the highest frequency first."""
        return inv_freq

    def attention_scaling(self) -> float:
        """The factor on every cosine and sine."""
        return 1


class DefaultRope(_BaseRope):
    rope_type: Literal["default"]


class LinearRope(_BaseRope):
    rope_type: Literal["linear"]
    factor: PositiveFloat

    def scale_inv_freq(self, inv_freq: Tensor, max_seq_len: int) -> Tensor:
        return inv_freq / self.factor


class ProportionalRope(_BaseRope):
    """Has the frequencies of a whole head, of which `partial_rotary_factor` keeps the highest and stops the others."""

    rope_type: Literal["proportional"]
    factor: PositiveFloat = 1

    def rotary_dim(self, head_dim: int) -> int:
        return head_dim

    def scale_inv_freq(self, inv_freq: Tensor, max_seq_len: int) -> Tensor:
        num_kept = int(self.partial_rotary_factor * len(inv_freq))
        return inv_freq * (torch.arange(len(inv_freq)) < num_kept) / self.factor


class DynamicNtkRope(_BaseRope):
    """Raises the base, which scales the lowest frequency in full and the highest not at all."""

    rope_type: Literal["dynamic"]
    factor: PositiveFloat
    max_position_embeddings: PositiveInt

    def scale_inv_freq(self, inv_freq: Tensor, max_seq_len: int) -> Tensor:
        excess_length = max(0, max_seq_len / self.max_position_embeddings - 1)
        scaling_factor = 1 + self.factor * excess_length
        return inv_freq / scaling_factor ** torch.linspace(0, 1, len(inv_freq))


class Llama3Rope(_BaseRope):
    """Divides the low frequencies by the factor, keeps the high ones, and interpolates between them."""

    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt

    def scale_inv_freq(self, inv_freq: Tensor, max_seq_len: int) -> Tensor:
        num_rotations = self.original_max_position_embeddings * inv_freq / (2 * math.pi)
        smooth = (num_rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(inv_freq / self.factor, inv_freq, smooth.clamp(0, 1))


class _AttentionScaledRope(_BaseRope):
    """The parameters of the types that scale attention as well as the frequencies."""

    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: Annotated[int, Field(gt=1)]

    @property
    def scaling_factor(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings


class YarnRope(_AttentionScaledRope):
    """Ramps from unscaled to scaled frequencies, from the one with beta_fast rotations to the one with beta_slow."""

    rope_type: Literal["yarn"]
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    truncate: bool = True

    def scale_inv_freq(self, inv_freq: Tensor, max_seq_len: int) -> Tensor:
        num_freqs = len(inv_freq)
        low = self._correction_dim(self.beta_fast, num_freqs)
        high = self._correction_dim(self.beta_slow, num_freqs)
        if self.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, 2 * num_freqs - 1)
        ramp_width = YARN_MIN_RAMP_WIDTH if high == low else high - low
        ramp = ((torch.arange(num_freqs) - low) / ramp_width).clamp(0, 1)
        return torch.lerp(inv_freq, inv_freq / self.scaling_factor, ramp)

    def attention_scaling(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        growth = YARN_MSCALE_SLOPE * math.log(max(1, self.scaling_factor))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _correction_dim(self, num_rotations: float, num_freqs: int) -> float:
        """The index of the frequency that makes `num_rotations` over the original context."""
        max_rotations = self.original_max_position_embeddings / (2 * math.pi)
        return num_freqs * math.log(max_rotations / num_rotations, self.rope_theta)


class LongRope(_AttentionScaledRope):
    """Divides every frequency by its entry in one of two lists."""

    rope_type: Literal["longrope"]
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]

    def scale_inv_freq(self, inv_freq: Tensor, max_seq_len: int) -> Tensor:
        factors = self.long_factor if max_seq_len > self.original_max_position_embeddings else self.short_factor
        if len(factors) != len(inv_freq):
            raise FatalError(f"the short_factor and long_factor in config.json must have {len(inv_freq)} entries")
        return inv_freq / torch.tensor(factors)

    def attention_scaling(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        growth = math.log(max(1, self.scaling_factor), self.original_max_position_embeddings)
        return math.sqrt(1 + growth)


RopeConfig = Annotated[
    DefaultRope | LinearRope | ProportionalRope | DynamicNtkRope | Llama3Rope | YarnRope | LongRope,
    Field(discriminator="rope_type"),
]
