"""The logits processor for `bad_words`, which bans a word's last token wherever the output ends with its others."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, LogitsRow

PADDING = -1
# The bias is finite, so that a token remains to be sampled where a grammar allows only banned ones.
BAN_BIAS = -1e9


class BadWordsProcessor(LogitsProcessor):
    """The words are matched on the device, so the host does not wait for the last token."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._words_by_slot: dict[int, Tensor] = {}  # [num_words, max_word_len], padded at the start

    def applies_to(self, sequence: Sequence) -> bool:
        return bool(sequence.bad_word_token_ids)

    def add_sequence(self, sequence: Sequence) -> None:
        words = sequence.bad_word_token_ids
        padded = np.full((len(words), max(map(len, words))), PADDING, np.int32)
        for row, word in zip(padded, words, strict=True):
            row[-len(word) :] = word
        self._words_by_slot[sequence.slot] = self._device.upload(padded)

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        for row in rows:
            words = self._words_by_slot[row.sequence.slot]
            prefixes = words[:, :-1]
            prefix_len = prefixes.shape[1]
            start = max(row.sequence.num_prompt_tokens, row.position - prefix_len)
            output_end = token_ids[row.sequence.slot, start : row.position]
            output_end = F.pad(output_end, (prefix_len - len(output_end), 0), value=PADDING)
            is_begun = ((prefixes == output_end) | (prefixes == PADDING)).all(dim=1)
            logits[row.index].index_add_(0, words[:, -1], torch.where(is_begun, BAN_BIAS, 0.0))
