"""The step that leaves only the tokens that a sequence's grammar allows."""

import math

import numpy as np
from torch import Tensor

from tokenbus_worker.devices.interface import Device
from tokenbus_worker.logits.interface import LogitsStep, Row


def _mask(logits: Tensor, rows: list[Row], tokens: Tensor, device: Device) -> None:
    """The one step that waits for the device: a mask follows from the last token, and is worked out on the host."""
    masks = []
    for row in rows:
        guide = row.sequence.grammar
        assert guide
        masks.append(guide.allowed_after(tokens[row.sequence.slot, guide.position : row.position].tolist()))
    for row, forbidden in zip(rows, device.upload(np.stack(masks)[:, : logits.shape[1]] == 0), strict=True):
        logits[row.index].masked_fill_(forbidden, -math.inf)


GRAMMAR = LogitsStep(lambda sequence: sequence.grammar is not None, _mask)
