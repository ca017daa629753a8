"""The private bus of a `tokenbus serve` with no --bus: creating it, and finding it for the operator's commands."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.machine import is_private_folder
from tokenbus_common.settings import BusSettings

PARENT_FOLDER = Path("/tmp")  # not TMPDIR, since a Unix socket's path must be short
FOLDER_PREFIX = "tokenbus-"
PROBE_TIMEOUT = 1


@contextmanager
def private_folder() -> Iterator[Path]:
    """A folder of this user's alone, for a supervisor's buses and keys. It is removed afterwards."""
    with tempfile.TemporaryDirectory(prefix=FOLDER_PREFIX, dir=PARENT_FOLDER) as folder:
        yield Path(folder)


def find_bus(settings: BusSettings) -> BusAddress:
    """The bus in --bus, or else the only private bus of this user's on this host."""
    if settings.bus:
        return BusAddress.parse(settings)
    folders = sorted(PARENT_FOLDER.glob(f"{FOLDER_PREFIX}*"))
    # Any user can make a folder with the prefix, so only one that is this user's alone is trusted.
    folders = [folder for folder in folders if is_private_folder(folder)]
    folders += [subfolder for folder in folders for subfolder in sorted(folder.glob("*/"))]  # one for each model
    buses = [f"ipc://{folder}" for folder in folders if _is_listening(folder)]
    if not buses:
        raise FatalError("no `tokenbus serve` of yours runs on this host with a private bus; name a bus with --bus")
    if len(buses) > 1:
        raise FatalError(
            f"{len(buses)} servers or models of yours run on this host; choose with --bus: {', '.join(buses)}"
        )
    return BusAddress.parse(settings.model_copy(update={"bus": buses[0]}))


def _is_listening(folder: Path) -> bool:
    """A server that was killed leaves its folder behind."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(PROBE_TIMEOUT)
            probe.connect(str(folder / "in"))
    except OSError:
        return False
    return True
