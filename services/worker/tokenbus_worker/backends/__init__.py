"""Choosing a backend."""

import torch

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_worker.backends.interface import Backend
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.devices.interface import Device


def open_backend(name: str | None, device: Device, dtype: torch.dtype) -> Backend:
    """The named backend or else the device's own, for which `reference` stands in if it is not installed."""
    chosen = name or device.backend
    try:
        if chosen == "cpu":
            from tokenbus_worker.backends.cpu import CpuBackend

            return CpuBackend(device)
        if chosen == "triton":
            from tokenbus_worker.backends.triton import TritonBackend

            return TritonBackend(device, dtype)
    except ImportError as error:
        if name:
            raise FatalError(f"the {name} backend is not available: {error}") from None
        log.warning(f"running on the slow `reference` backend, since `{chosen}` is not available", cause=str(error))
    return ReferenceBackend(device, dtype)
