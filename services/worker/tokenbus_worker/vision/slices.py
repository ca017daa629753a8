"""Running one long call in slices, so that steps go on between them. The call stays on the main thread."""

import time
from collections.abc import Callable

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from tokenbus_worker.devices.interface import Device

SLICE_SECONDS = 0.1
MAX_PIECE_FLOPS = 1e10  # of one kernel call on a CPU. A slice may run over by that much.
ASYNCHRONOUS_PIECE_FLOPS = 2e12  # A GPU is that much faster, and the host must wait for it to learn the time.


class Slicer:
    """The sliced code calls `count` before each piece of work. Outside of a SlicedCall that does nothing."""

    def __init__(self, device: Device) -> None:
        self.piece_flops = ASYNCHRONOUS_PIECE_FLOPS if device.is_asynchronous else MAX_PIECE_FLOPS
        self.deadline: float | None = None  # of the slice that is running
        self._device = device
        self._nothing = torch.empty(0, device=device.place)
        self._unawaited_flops = 0.0

    def count(self, flops: float) -> None:
        if self.deadline is None:
            return
        self._unawaited_flops += flops
        if self._device.is_asynchronous and self._unawaited_flops > self.piece_flops:
            self._unawaited_flops = flops
            self._device.download(self._nothing).wait()
        caller = getcurrent().parent
        if caller and time.monotonic() > self.deadline:
            caller.switch()


class SlicedCall:
    def __init__(self, function: Callable[[], Tensor], slicer: Slicer) -> None:
        self._greenlet = greenlet(function)
        self._slicer = slicer

    @torch.inference_mode()
    def run_slice(self) -> Tensor | None:
        """Returns the function's result once it has ended, and raises what it raises."""
        self._slicer.deadline = time.monotonic() + SLICE_SECONDS
        try:
            result = self._greenlet.switch()
        finally:
            self._slicer.deadline = None
        return result if self._greenlet.dead else None
