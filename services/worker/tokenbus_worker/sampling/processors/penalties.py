"""The repetition penalty, over prompt and output, and the presence and frequency penalties, over the output alone."""

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, LogitsRow

NO_PENALTIES = (1, 0, 0)


class PenaltiesProcessor(LogitsProcessor):
    def applies_to(self, sequence: Sequence) -> bool:
        return _penalties(sequence.sampling) != NO_PENALTIES

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        # Both tables are split into columns of [num_rows, 1].
        layout = np.array(
            [(row.index, row.sequence.slot, row.sequence.num_prompt_tokens, row.position) for row in rows]
        )
        row_indices, slots, prompt_lens, seq_lens = self._device.upload(layout).split(1, dim=1)
        penalties = np.array([_penalties(row.sequence.sampling) for row in rows], np.float32)
        repetition, presence, frequency = self._device.upload(penalties).split(1, dim=1)

        # The following are [num_rows, max_seq_len]. A shorter sequence repeats its last token.
        max_seq_len = int(layout[:, -1].max())
        positions = torch.arange(max_seq_len, device=logits.device)
        seen_token_ids = token_ids[slots, positions.minimum(seq_lens - 1)].long()
        is_output = (positions >= prompt_lens) & (positions < seq_lens)
        output_counts = _count_occurrences(seen_token_ids, is_output, logits)

        seen_logits = logits[row_indices, seen_token_ids]
        seen_logits = torch.where(seen_logits > 0, seen_logits / repetition, seen_logits * repetition)
        # All occurrences of a token write the same value, so the order of the writes does not matter.
        logits[row_indices, seen_token_ids] = seen_logits - frequency * output_counts - presence * (output_counts > 0)


def _penalties(sampling: SamplingParams) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def _count_occurrences(token_ids: Tensor, is_counted: Tensor, logits: Tensor) -> Tensor:
    """For every entry of `token_ids`, how often its token stands at the counted positions of the same row."""
    bin_counts = logits.new_zeros(len(token_ids), logits.shape[1])
    return bin_counts.scatter_add_(1, token_ids, is_counted.float()).gather(1, token_ids)
