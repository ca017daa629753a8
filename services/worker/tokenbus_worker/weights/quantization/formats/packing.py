"""Unpacking the 4-bit and 8-bit integers that the formats pack into int32 words."""

import math

import torch
from torch import Tensor

WORD_BITS = 32


def num_words(num_values: int, bits: int) -> int:
    return math.ceil(num_values * bits / WORD_BITS)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """[num_rows, num_words] in int32 to [num_rows, num_values] in uint8. A word's lowest bits come first."""
    packed_bytes = packed.reshape(-1).contiguous().view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        return packed_bytes
    low_nibbles = packed_bytes & 0xF
    high_nibbles = packed_bytes >> 4
    return torch.stack([low_nibbles, high_nibbles], dim=-1).flatten(1)
