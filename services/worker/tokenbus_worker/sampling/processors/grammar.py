"""The logits processor for structured outputs, which leaves only the tokens that a sequence's grammar allows."""

import numpy as np
from llguidance import LLExecutor
from numpy.typing import NDArray
from torch import Tensor

from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.batching.grammar_state import GrammarState
from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.sampling.processors.interface import LogitsProcessor, LogitsRow


class GrammarProcessor(LogitsProcessor):
    """The host computes the bitmasks while the device runs the forward pass. The grammars must be up to date."""

    def __init__(self, device: Device, backend: Backend) -> None:
        super().__init__(device)
        self._backend = backend
        self._bitmasks: NDArray[np.uint8] = np.empty(0, np.uint8)  # [row, byte], from `prepare`
        # The host's cores are free for bitmasks only where they are not the device.
        self._executor = LLExecutor(device.threads) if device.is_asynchronous else None

    def applies_to(self, sequence: Sequence) -> bool:
        return sequence.grammar is not None

    def prepare(self, rows: list[LogitsRow]) -> None:
        grammars = []
        for row in rows:
            grammar = row.sequence.grammar
            assert grammar
            if row.position == grammar.position:  # The sequence's other rows follow its draft tokens.
                grammars.append(grammar)
        if self._executor:  # On an asynchronous device, a sequence with a grammar has no draft.
            self._bitmasks = GrammarState.compute_next_bitmasks(grammars, self._executor)
        else:
            bitmasks = bytearray().join(bitmask for grammar in grammars for bitmask in grammar.compute_bitmasks())
            self._bitmasks = np.frombuffer(bitmasks, np.uint8).reshape(len(rows), -1)

    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        row_indices = self._device.upload(np.array([row.index for row in rows]))
        self._backend.apply_token_bitmask(logits, row_indices, self._device.upload(self._bitmasks))
