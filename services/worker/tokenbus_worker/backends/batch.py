"""A step as the kernels see it: one row for each token to compute, and each sequence's rows side by side."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.signedinteger[Any]]
NO_ADAPTER = -1
SECTIONS = 4


@dataclass(frozen=True)
class Batch:
    """All tensors are int32 and on the device."""

    slots: Tensor  # [rows]
    positions: Tensor  # [rows]
    adapter_indices: Tensor  # [rows], with -1 for none
    state_slots: Tensor  # [rows]: places in the state cache. A sequence that begins at position 0 reads zeros instead.
    query_start_loc: Tensor  # [sequences + 1]: each sequence's first row
    token_ids: Tensor  # [slot, position]
    block_tables: Tensor  # [slot, position // BLOCK_TOKENS], with the same row stride as `tokens`
    num_tokens: int
    num_seqs: int

    @classmethod
    def from_packed(cls, packed: Tensor, rows: int, sequences: int, tokens: Tensor, tables: Tensor) -> "Batch":
        """Views of what `pack` made."""
        section = _aligned(rows)
        slots, positions, adapters, states = (packed[index * section :][:rows] for index in range(SECTIONS))
        return cls(slots, positions, adapters, states, packed[SECTIONS * section :], tokens, tables, rows, sequences)


def pack_batch(slots: Ints, computed: Ints, counts: Ints, adapters: Ints, states: Ints) -> Ints:
    """One array, for one copy to the device, from a column of each sequence's facts."""
    ends = counts.cumsum()
    rows = int(ends[-1])
    section = _aligned(rows)
    packed = np.zeros(SECTIONS * section + len(slots) + 1, np.int32)
    by_row = packed[: SECTIONS * section].reshape(SECTIONS, section)[:, :rows]
    by_row[:] = np.array([slots, computed + counts - ends, adapters, states]).repeat(counts, axis=1)
    by_row[1] += np.arange(rows, dtype=np.int32)
    packed[SECTIONS * section + 1 :] = ends
    return packed


def _aligned(count: int) -> int:
    return -(-count // 4) * 4  # 16 bytes: Triton compiles a kernel again for a pointer of another alignment
