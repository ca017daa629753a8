"""Choosing a device, among the built-in ones and those that plug-ins add."""

from importlib.metadata import entry_points

from tokenbus_common.errors import FatalError
from tokenbus_common.machine import run_on_numa_node
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.devices.cuda import CudaDevice
from tokenbus_worker.devices.interface import Device

ENTRY_POINT_GROUP = "tokenbus.devices"


def open_device(settings: WorkerSettings, group: str = "") -> Device:
    """The device that --device names, or else the most preferred one that is present. `group` names the rank's."""
    if settings.numa_node is not None:
        run_on_numa_node(settings.numa_node)
    classes: dict[str, type[Device]] = {"cpu": CpuDevice, "cuda": CudaDevice}
    classes |= {entry_point.name: entry_point.load() for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    if settings.device is None:
        present = [device_class for device_class in classes.values() if device_class.present()]
        preferred = max(present, key=lambda device_class: device_class.preference)
        return preferred(settings, preferred.claim_index(settings, group))

    name, colon, index = settings.device.partition(":")
    has_bad_index = bool(colon) and not index.isdecimal()
    if name not in classes or has_bad_index:
        raise FatalError(f"--device must be NAME or NAME:INDEX with one of {', '.join(classes)}, not {settings.device}")
    if not classes[name].present():
        raise FatalError(f"--device is {settings.device}, but torch finds no such device here")
    return classes[name](settings, int(index) if index else classes[name].claim_index(settings, group))
