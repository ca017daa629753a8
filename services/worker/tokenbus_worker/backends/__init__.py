"""Choosing the backend, which is the set of kernels that a worker runs on."""

import torch

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_worker.backends.interface import Backend, BackendUnavailableError
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.devices.interface import Device


def open_backend(requested_name: str | None, device: Device, dtype: torch.dtype, is_deterministic: bool) -> Backend:
    """The requested backend, or else the device's default. A default that cannot run here gives way to `reference`."""
    name = requested_name or device.backend
    try:
        if name == "cpu":
            from tokenbus_worker.backends.cpu import CpuBackend

            return CpuBackend(device, has_precise_inputs=dtype == torch.float32)
        if name == "triton":
            from tokenbus_worker.backends.triton import TritonBackend

            return TritonBackend(device, dtype, is_deterministic)
    except (ImportError, BackendUnavailableError) as error:
        if requested_name:
            raise FatalError(f"the {name} backend is not available: {error}") from None
        log.warning(f"running on the slow `reference` backend, since `{name}` is not available", cause=str(error))
    return ReferenceBackend(device, dtype)
