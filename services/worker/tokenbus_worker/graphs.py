"""Decoding through captured graphs: one for each of a few batch sizes, with smaller batches padded up."""

import bisect
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from tokenbus_worker.backends.interface import Backend, Forward
from tokenbus_worker.batch import Batch, Ints, pack
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.slots import Slots


class Graphs:
    def __init__(self, device: Device, slots: Slots) -> None:
        self._device, self._slots = device, slots
        self._sizes: list[int] = []
        self._graphs: dict[int, tuple[Tensor, Forward]] = {}  # each with the packed batch that it reads

    def capture(self, backend: Backend, forward: Callable[[Batch], Tensor], sizes: list[int]) -> None:
        nothing = np.zeros(0, np.int64)
        for size in sorted(sizes, reverse=True):  # the smaller ones fit in the memory of the larger
            packed = self._padded(nothing, nothing, size).clone()
            batch = Batch.over(packed, size, size, self._slots.tokens, self._slots.tables)
            self._graphs[size] = packed, backend.capture(partial(forward, batch))
        self._sizes = sorted(self._graphs)

    def clear(self) -> None:
        self._sizes, self._graphs = [], {}

    def covers(self, rows: int) -> bool:
        return bool(self._sizes) and rows <= self._sizes[-1]

    def run(self, slots: Ints, positions: Ints) -> Tensor:
        """One token of each sequence. The result is valid until the next run."""
        size = self._sizes[bisect.bisect_left(self._sizes, len(slots))]
        packed, replay = self._graphs[size]
        packed.copy_(self._padded(slots, positions, size))
        return replay()[: len(slots)]

    def _padded(self, slots: Ints, positions: Ints, size: int) -> Tensor:
        """The padding rows all compute position 0 of the spare slot, whose block is no sequence's."""
        columns = np.full((3, size), [[self._slots.spare], [0], [1]])
        columns[0, : len(slots)], columns[1, : len(slots)] = slots, positions
        return self._device.upload(pack(*columns))
