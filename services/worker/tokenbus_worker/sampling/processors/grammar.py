"""The logits processor for structured outputs, which leaves only the tokens that a sequence's grammar allows."""

import numpy as np
from torch import Tensor

from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, LogitsRow


class GrammarProcessor(LogitsProcessor):
    """The host computes the bitmasks while the device runs the forward pass. The grammars must be up to date."""

    def __init__(self, device: Device, backend: Backend) -> None:
        super().__init__(device)
        self._backend = backend

    def applies_to(self, sequence: Sequence) -> bool:
        return sequence.grammar is not None

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        bitmasks = bytearray()
        for row in rows:
            grammar = row.sequence.grammar
            assert grammar
            if row.position == grammar.position:  # The sequence's other rows follow its draft tokens.
                bitmasks += b"".join(grammar.compute_bitmasks())
        allowed = np.frombuffer(bitmasks, np.uint8).reshape(len(rows), -1)
        row_indices = self._device.upload(np.array([row.index for row in rows]))
        self._backend.apply_token_bitmask(logits, row_indices, self._device.upload(allowed))
