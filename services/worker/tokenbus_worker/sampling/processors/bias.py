"""The logits processors that add to the logits of listed tokens: `logit_bias` and `min_tokens`."""

import math

import numpy as np
from torch import Tensor

from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, LogitsRow


class LogitBiasProcessor(LogitsProcessor):
    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.sampling.logit_bias)

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        entries = []
        for row in rows:
            for token_id, bias in row.sequence.sampling.logit_bias.items():
                entries.append((row.index, token_id, bias))
        _add_biases(logits, entries, self._device)


class MinTokensProcessor(LogitsProcessor):
    """Bans a sequence's stop tokens until its output has `min_tokens` tokens."""

    def applies_to(self, sequence: Sequence) -> bool:
        return sequence.sampling.min_tokens > 0

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        entries = []
        for row in rows:
            num_output_tokens = row.position - row.sequence.num_prompt_tokens
            if num_output_tokens < row.sequence.sampling.min_tokens:
                for token_id in row.sequence.stop_token_ids:
                    entries.append((row.index, token_id, -math.inf))
        _add_biases(logits, entries, self._device)


def _add_biases(logits: Tensor, entries: list[tuple[int, int, float]], device: Device) -> None:
    """An entry is (row index, token id, bias)."""
    if not entries:
        return
    row_indices, token_ids, biases = zip(*entries, strict=True)
    indices = device.upload(np.array([row_indices, token_ids]))
    logits[indices[0], indices[1]] += device.upload(np.array(biases, np.float32))
