"""The private bus of a `tokenbus serve` with no --bus: creating it, and finding it for the operator's commands."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenbus_cli.fleet.buses import folder_name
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


def find_bus(settings: BusSettings, model_name: str | None = None) -> BusAddress:
    """The bus in --bus, or else the only private bus of this user's on this host that may serve the model."""
    if settings.bus:
        return BusAddress.parse(settings)
    folders = sorted(PARENT_FOLDER.glob(f"{FOLDER_PREFIX}*"))
    # Any user can make a folder with the prefix, so only one that is this user's alone is trusted.
    folders = [folder for folder in folders if is_private_folder(folder)]
    # A server of several models, or with a config file, has a subfolder for each. Otherwise the folder is the bus.
    model_folders = [subfolder for folder in folders for subfolder in sorted(folder.glob("*/"))]
    listening = [folder for folder in folders + model_folders if _is_listening(folder)]
    if not listening:
        raise FatalError("no `tokenbus serve` of yours runs on this host with a private bus; name a bus with --bus")
    candidates = listening
    if model_name:
        named = [folder for folder in listening if _model_of(folder) == folder_name(model_name)]
        candidates = named or [folder for folder in listening if _model_of(folder) is None]
    if not candidates:
        raise FatalError(f"no server of yours on this host has the model {model_name}; there is {_listed(listening)}")
    if len(candidates) > 1:
        cause = f"{len(candidates)} servers or models of yours run on this host"
        raise FatalError(f"{cause}; choose with --model or --bus: {_listed(candidates)}")
    return BusAddress.parse(settings.model_copy(update={"bus": f"ipc://{candidates[0]}"}))


def _model_of(folder: Path) -> str | None:
    """None if the folder's name does not tell."""
    return None if folder.parent == PARENT_FOLDER else folder.name.rpartition("-")[0]


def _listed(folders: list[Path]) -> str:
    return ", ".join(f"{_model_of(folder) or 'one model'} at ipc://{folder}" for folder in folders)


def _is_listening(folder: Path) -> bool:
    """A server that was killed leaves its folder behind."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(PROBE_TIMEOUT)
            probe.connect(str(folder / "in"))
    except OSError:
        return False
    return True
