"""A step as the kernels see it: one row for each token to compute, and each sequence's rows side by side."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.signedinteger[Any]]


@dataclass(frozen=True)
class Batch:
    """All tensors are int32 and on the device."""

    slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    starts: Tensor  # [sequences + 1]: each sequence's first row
    tokens: Tensor  # [slot, position]
    tables: Tensor  # [slot, position // BLOCK_TOKENS], with the same row stride as `tokens`
    rows: int
    sequences: int

    @classmethod
    def over(cls, packed: Tensor, rows: int, sequences: int, tokens: Tensor, tables: Tensor) -> "Batch":
        """Views of what `pack` made."""
        section = _aligned(rows)
        starts = packed[2 * section : 2 * section + sequences + 1]
        return cls(packed[:rows], packed[section : section + rows], starts, tokens, tables, rows, sequences)


def pack(slots: Ints, computed: Ints, counts: Ints) -> Ints:
    """One array, for one copy to the device, from each sequence's slot, tokens so far and tokens to compute."""
    ends = counts.cumsum()
    rows = int(ends[-1])
    section = _aligned(rows)
    packed = np.zeros(2 * section + len(slots) + 1, np.int32)
    packed[:rows] = slots.repeat(counts)
    packed[section : section + rows] = np.arange(rows) + (computed + counts - ends).repeat(counts)
    packed[2 * section + 1 :] = ends
    return packed


def _aligned(count: int) -> int:
    return -(-count // 4) * 4  # 16 bytes: Triton compiles a kernel again for a pointer of another alignment
