"""The step that leaves only the tokens that a sequence's grammar allows."""

import numpy as np
from torch import Tensor

from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, Row


def grammar(backend: Backend) -> LogitsProcessor:
    """The one step that waits for the device: a mask follows from the last token, and is worked out on the host."""

    def mask(logits: Tensor, rows: list[Row], tokens: Tensor, device: Device) -> None:
        guides = [guide for row in rows if (guide := row.sequence.grammar)]
        unseen = [range(guide.position, row.position) for guide, row in zip(guides, rows, strict=True)]
        places = [(row.sequence.slot, position) for row, own in zip(rows, unseen, strict=True) for position in own]
        fresh = iter(tokens[tuple(device.upload(np.array(places).T.copy()))].tolist() if places else ())
        masks = [guide.allowed_after([next(fresh) for _ in own]) for guide, own in zip(guides, unseen, strict=True)]
        backend.apply_token_bitmask(
            logits, device.upload(np.array([row.index for row in rows])), device.upload(np.stack(masks))
        )

    return LogitsProcessor(lambda sequence: sequence.grammar is not None, mask)
