"""The logits processor for structured outputs, which leaves only the tokens that a sequence's grammar allows."""

from itertools import islice

import numpy as np
from torch import Tensor

from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, LogitsRow


class GrammarProcessor(LogitsProcessor):
    """Waits for the device, because a bitmask depends on the last token and is computed on the host."""

    def __init__(self, device: Device, backend: Backend) -> None:
        super().__init__(device)
        self._backend = backend

    def applies_to(self, sequence: Sequence) -> bool:
        return sequence.grammar is not None

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        unconsumed_token_ids = iter(self._read_unconsumed_token_ids(rows, token_ids))
        bitmasks = []
        for row in rows:
            grammar = row.sequence.grammar
            assert grammar
            num_unconsumed = row.position - grammar.position
            bitmasks.append(grammar.advance(list(islice(unconsumed_token_ids, num_unconsumed))))
        row_indices = self._device.upload(np.array([row.index for row in rows]))
        self._backend.apply_token_bitmask(logits, row_indices, self._device.upload(np.stack(bitmasks)))

    def _read_unconsumed_token_ids(self, rows: list[LogitsRow], token_ids: Tensor) -> list[int]:
        """The tokens that the grammars have not consumed yet, row after row, in one read from the device."""
        indices = []
        for row in rows:
            assert row.sequence.grammar
            for position in range(row.sequence.grammar.position, row.position):
                indices.append((row.sequence.slot, position))
        if not indices:
            return []
        slots, positions = self._device.upload(np.array(indices).T.copy())
        return token_ids[slots, positions].tolist()
