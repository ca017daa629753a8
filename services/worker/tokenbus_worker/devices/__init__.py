"""Choosing a device, among the built-in ones and those that plug-ins add."""

from importlib.metadata import entry_points

from tokenbus_common.errors import FatalError
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.devices.cuda import CudaDevice
from tokenbus_worker.devices.interface import Device

ENTRY_POINTS = "tokenbus.devices"


def open_device(settings: WorkerSettings) -> Device:
    kinds: dict[str, type[Device]] = {"cpu": CpuDevice, "cuda": CudaDevice}
    kinds |= {entry.name: entry.load() for entry in entry_points(group=ENTRY_POINTS)}
    if settings.device is None:
        best = max((kind for kind in kinds.values() if kind.present()), key=lambda kind: kind.preference)
        return best(settings, None)
    name, colon, index = settings.device.partition(":")
    if name not in kinds or (colon and not index.isdecimal()):
        raise FatalError(f"--device must be NAME or NAME:INDEX with one of {', '.join(kinds)}, not {settings.device}")
    if not kinds[name].present():
        raise FatalError(f"--device is {settings.device}, but torch finds no such device here")
    return kinds[name](settings, int(index) if index else None)
