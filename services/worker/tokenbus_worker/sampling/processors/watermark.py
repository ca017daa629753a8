"""The watermark of Kirchenbauer et al. (2023), as transformers' WatermarkDetector looks for it on the CPU."""

import numpy as np
import torch
from torch import Tensor

from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, LogitsRow

HASHING_KEY = 15485863  # the detector's default


class WatermarkProcessor(LogitsProcessor):
    """Adds `delta` to the logits of a green list, which is a share `gamma` of the vocabulary.

    Waits for the device, because the green list comes from the host's generator, seeded with the last token.
    """

    def __init__(self, device: Device, gamma: float, delta: float) -> None:
        super().__init__(device)
        self._gamma = gamma
        self._delta = delta

    def applies_to(self, sequence: Sequence) -> bool:
        return sequence.sampling.watermark

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        last_token_indices = np.array([(row.sequence.slot, row.position - 1) for row in rows])
        slots, positions = self._device.upload(last_token_indices).T
        vocab_size = logits.shape[1]
        green_list_size = int(vocab_size * self._gamma)
        last_token_ids = self._device.download(token_ids[slots, positions]).wait()
        for row, last_token_id in zip(rows, last_token_ids, strict=True):
            generator = torch.Generator().manual_seed(HASHING_KEY * last_token_id)
            green_list = torch.randperm(vocab_size, generator=generator)[:green_list_size]
            logits[row.index, self._device.upload(green_list.numpy())] += self._delta
