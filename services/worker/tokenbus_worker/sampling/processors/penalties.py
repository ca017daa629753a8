"""The repetition penalty, over prompt and reply, and the presence and frequency penalties, over the reply."""

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.protocol.request import SamplingParams
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, Row


def _amounts(sampling: SamplingParams) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def _penalize(logits: Tensor, rows: list[Row], tokens: Tensor, device: Device) -> None:
    facts = np.array([(row.index, row.sequence.slot, row.sequence.prompt_length, row.position) for row in rows])
    index, slot, prompt_length, length = device.upload(facts).split(1, dim=1)  # each [rows, 1]
    amounts = np.array([_amounts(row.sequence.sampling) for row in rows], np.float32)
    repetition, presence, frequency = device.upload(amounts).split(1, dim=1)

    positions = torch.arange(int(facts[:, 3].max()), device=logits.device)
    seen = tokens[slot, positions.minimum(length - 1)].long()  # shorter rows repeat their last token
    in_reply = ((positions >= prompt_length) & (positions < length)).float()
    counts = logits.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, seen, in_reply).gather(1, seen)
    values = logits[index, seen]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits[index, seen] = values - frequency * counts - presence * (counts > 0)  # a token's copies write one value


PENALTIES = LogitsProcessor(lambda sequence: _amounts(sequence.sampling) != (1, 0, 0), _penalize)
