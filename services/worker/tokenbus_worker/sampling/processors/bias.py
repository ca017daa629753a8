"""The steps that add to the logits of listed tokens: logit_bias, and min_tokens."""

import math

import numpy as np
from torch import Tensor

from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, Row


def _bias(logits: Tensor, rows: list[Row], _tokens: Tensor, device: Device) -> None:
    _add(logits, [(row.index, *entry) for row in rows for entry in row.sequence.sampling.logit_bias.items()], device)


def _hold_stop_tokens_off(logits: Tensor, rows: list[Row], _tokens: Tensor, device: Device) -> None:
    early = [row for row in rows if row.position - row.sequence.prompt_length < row.sequence.sampling.min_tokens]
    _add(logits, [(row.index, token, -math.inf) for row in early for token in row.sequence.stop_tokens], device)


def _add(logits: Tensor, entries: list[tuple[int, int, float]], device: Device) -> None:
    if entries:
        rows, tokens, amounts = zip(*entries, strict=True)
        places = device.upload(np.array([rows, tokens]))
        logits[places[0], places[1]] += device.upload(np.array(amounts, np.float32))


LOGIT_BIAS = LogitsProcessor(lambda sequence: bool(sequence.sampling.logit_bias), _bias)
MIN_TOKENS = LogitsProcessor(lambda sequence: sequence.sampling.min_tokens > 0, _hold_stop_tokens_off)
