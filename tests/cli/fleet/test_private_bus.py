import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tokenbus_cli.fleet import private_bus
from tokenbus_cli.fleet.private_bus import find_bus, private_folder
from tokenbus_cli.main import app
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import BusSettings


@pytest.fixture
def open_private_bus(monkeypatch):
    """Opens buses in a folder of the test's own, where no real server is."""
    with ExitStack() as stack:
        parent_folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        monkeypatch.setattr(private_bus, "PARENT_FOLDER", Path(parent_folder))

        def open_bus():
            folder = stack.enter_context(private_folder())
            name = f"ipc://{folder}"
            listener = stack.enter_context(socket.create_server(f"{folder}/in", family=socket.AF_UNIX))
            return SimpleNamespace(name=name, folder=folder, listener=listener)

        yield open_bus


def test_a_bus_is_found_only_if_it_is_private_and_listening(open_private_bus):
    open_private_bus().listener.close()  # its server was killed
    open_private_bus().folder.chmod(0o777)  # any user may have put the socket there
    with pytest.raises(FatalError, match="no `tokenbus serve`"):
        find_bus(BusSettings())
    bus = open_private_bus()
    assert find_bus(BusSettings()).name == bus.name


def test_two_private_buses_are_listed_to_choose_from(open_private_bus):
    bus = open_private_bus()
    open_private_bus()
    with pytest.raises(FatalError, match=f"2 servers or models .*{bus.name}"):
        find_bus(BusSettings())


def test_a_command_fails_on_a_bus_with_no_hub():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.raises(FatalError, match="no connection"):
        app(["reset-cache", "--bus", f"ipc://{folder}"])
