"""The bus of a plain `tokenbus serve`: making one, and finding it again for the operator's commands."""

import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import BusSettings

ROOT, PREFIX = Path("/tmp"), "tokenbus-"  # not TMPDIR, since a Unix socket's path must be short


@contextmanager
def own_bus(settings: BusSettings) -> Iterator[BusSettings]:
    """The given bus or else a private one."""
    with ExitStack() as stack:
        folder = settings.bus or "ipc://" + stack.enter_context(tempfile.TemporaryDirectory(None, PREFIX, ROOT))
        settings = settings.model_copy(update={"bus": folder})
        BusAddress.parse(settings)
        yield settings


def find_bus(settings: BusSettings) -> BusAddress:
    """The given bus, or else that of this user's one server on this host."""
    if settings.bus:
        return BusAddress.parse(settings)
    buses = [f"ipc://{folder}" for folder in sorted(ROOT.glob(f"{PREFIX}*")) if _is_own_and_open(folder)]
    if not buses:
        raise FatalError("no `tokenbus serve` of yours runs on this host with a private bus; name a bus with --bus")
    if len(buses) > 1:
        raise FatalError(f"{len(buses)} servers of yours run on this host; choose with --bus: {', '.join(buses)}")
    return BusAddress.parse(settings.model_copy(update={"bus": buses[0]}))


def _is_own_and_open(folder: Path) -> bool:
    """Anyone can make a folder of that name, and a server that was killed leaves its own behind."""
    try:
        facts = folder.lstat()
        if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
            return False
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            probe.connect(str(folder / "in"))
    except OSError:
        return False
    return True
