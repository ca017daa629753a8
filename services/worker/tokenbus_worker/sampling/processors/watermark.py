"""The watermark of Kirchenbauer et al. (2023), as transformers' WatermarkDetector looks for it on the CPU."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, Row

HASHING_KEY = 15485863  # the detector's default


def _favour(gamma: float, delta: float, logits: Tensor, rows: list[Row], tokens: Tensor, device: Device) -> None:
    """Waits for the device: the favoured tokens follow from the last one, by the host's generator."""
    slots, positions = device.upload(np.array([(row.sequence.slot, row.position - 1) for row in rows])).T
    vocabulary = logits.shape[1]
    for row, last in zip(rows, tokens[slots, positions].tolist(), strict=True):
        order = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(HASHING_KEY * last))
        logits[row.index, device.upload(order[: int(vocabulary * gamma)].numpy())] += delta


def watermark(gamma: float, delta: float) -> LogitsProcessor:
    return LogitsProcessor(lambda sequence: sequence.sampling.watermark, partial(_favour, gamma, delta))
