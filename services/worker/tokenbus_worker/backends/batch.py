"""A step as the kernels see it: one row for each token to compute, with the rows of a sequence adjacent."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_worker.arithmetic import round_up

Ints = NDArray[np.signedinteger[Any]]
NO_ADAPTER = -1

# A packed batch is [slots | positions | adapter_indices | state_slots | rope_offsets | query_start_loc].
NUM_TOKEN_SECTIONS = 5
POSITIONS_SECTION = 1
SECTION_ALIGNMENT = 4  # 16 bytes, since Triton compiles a kernel again for a pointer of another alignment


@dataclass(frozen=True)
class Batch:
    """All tensors are int32 and on the device."""

    slots: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    adapter_indices: Tensor  # [num_tokens], or NO_ADAPTER
    state_slots: Tensor  # [num_tokens], into the state cache. A sequence that starts at position 0 reads zeros instead.
    rope_offsets: Tensor  # [num_tokens]: the position for rope, less `positions`. Only M-RoPE's images change it.
    query_start_loc: Tensor  # [num_seqs + 1]: each sequence's first row, and then num_tokens
    token_ids: Tensor  # [slot, position]
    block_tables: Tensor  # [slot, position // BLOCK_SIZE], with the same row stride as `token_ids`
    window_block_tables: Tensor  # the same, for the sliding-window layers
    num_tokens: int
    num_seqs: int  # A graph's batch may end in empty sequences, which have no rows.
    is_decode: bool  # whether every sequence has exactly one row
    applies_lora: bool = True  # If not, no row has an adapter, and the layers leave their LoRA kernels out.
    images: "ImageRows | None" = None  # No graph holds a step with these.

    @classmethod
    def from_packed(
        cls,
        packed: Tensor,
        num_tokens: int,
        num_seqs: int,
        token_ids: Tensor,
        block_tables: Tensor,
        window_block_tables: Tensor | None = None,
        has_empty_seqs: bool = False,
        applies_lora: bool = True,
    ) -> "Batch":
        """Views of the array from `pack_batch`, once it is on the device. By default, all layers share one table."""
        section_len = round_up(num_tokens, SECTION_ALIGNMENT)
        end_of_sections = NUM_TOKEN_SECTIONS * section_len
        sections = [packed[start : start + num_tokens] for start in range(0, end_of_sections, section_len)]
        slots, positions, adapter_indices, state_slots, rope_offsets = sections
        return cls(
            slots=slots,
            positions=positions,
            adapter_indices=adapter_indices,
            state_slots=state_slots,
            rope_offsets=rope_offsets,
            query_start_loc=packed[end_of_sections:],
            token_ids=token_ids,
            block_tables=block_tables,
            window_block_tables=block_tables if window_block_tables is None else window_block_tables,
            num_tokens=num_tokens,
            num_seqs=num_seqs,
            is_decode=num_tokens == num_seqs and not has_empty_seqs,
            applies_lora=applies_lora,
        )


@dataclass(frozen=True)
class TwoWayRows:
    """The rows that see the whole of their image, as a batch in which each image is a sequence."""

    batch: Batch
    in_full_attention: bool  # If not, only the sliding-window layers see both ways.


@dataclass(frozen=True)
class ImageRows:
    """The rows of a batch that are an image's tokens."""

    rows: Tensor  # [num_rows], in int64
    embeddings: Tensor  # [num_rows, hidden_size], in place of the tokens' own
    layer_inputs: list[Tensor]  # Qwen3-VL's DeepStack: the same shape, added after each of the first decoder layers
    two_way: TwoWayRows | None = None
    # M-RoPE: [num_tokens, rotary_dim] in int64, the position for each entry of a row of rope's table, for all rows.
    # The batch's `rope_offsets` then lead to each row's own index.
    rope_positions: Tensor | None = None


def pack_batch(
    slots: Ints,
    num_computed_tokens: Ints,
    query_lens: Ints,
    adapter_indices: Ints,
    state_slots: Ints,
    rope_offsets: Ints | None = None,
) -> Ints:
    """A batch as one array, so that one copy takes it to the device. Each argument has an entry for every sequence."""
    end_rows = query_lens.cumsum()
    num_tokens = int(end_rows[-1])
    section_len = round_up(num_tokens, SECTION_ALIGNMENT)
    end_of_sections = NUM_TOKEN_SECTIONS * section_len
    packed = np.zeros(end_of_sections + len(slots) + 1, np.int32)

    sections = packed[:end_of_sections].reshape(NUM_TOKEN_SECTIONS, section_len)[:, :num_tokens]
    position_minus_row = num_computed_tokens + query_lens - end_rows
    columns = [slots, position_minus_row, adapter_indices, state_slots]
    if rope_offsets is not None:
        columns.append(rope_offsets)
    sections[: len(columns)] = np.array(columns).repeat(query_lens, axis=1)
    sections[POSITIONS_SECTION] += np.arange(num_tokens, dtype=np.int32)
    packed[end_of_sections + 1 :] = end_rows
    return packed
