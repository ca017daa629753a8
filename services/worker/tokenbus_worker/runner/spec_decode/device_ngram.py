"""Drafting by n-gram lookup on the device, over tokens that the host may not have seen."""

import numpy as np

from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.batching.slots import SlotTable
from tokenbus_worker.devices.interface import Device


class DeviceNgramLookup:
    def __init__(self, device: Device, backend: Backend, slot_table: SlotTable) -> None:
        self._device = device
        self._backend = backend
        self._slot_table = slot_table
        # No warm-up step has drafts, so this lookup is what compiles the kernel.
        self.write_drafts(np.array([slot_table.padding_slot]), context_lens=np.array([2]), draft_lens=np.array([1]))

    def write_drafts(self, slots: Ints, context_lens: Ints, draft_lens: Ints) -> None:
        requests = self._device.upload(np.stack([slots, context_lens, draft_lens], axis=1).astype(np.int32))
        if rejected := self._slot_table.rejected:
            requests[:, 1].sub_(rejected.of(requests[:, 0]))
        max_context_len = int(context_lens.max())
        self._backend.write_ngram_drafts(self._slot_table.token_ids, requests, max_context_len, int(draft_lens.max()))
