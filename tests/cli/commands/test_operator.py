"""`tokenbus reset-cache` and `tokenbus profile`."""

import gzip
import json
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.servers import until
from tokenbus_cli.commands.profile import _record
from tokenbus_cli.main import app
from tokenbus_cli.process import private_bus
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import ClusterStatus
from tokenbus_common.settings import BusSettings, ProfileSettings, SharedSettings


@pytest.fixture
def bus(real_server):
    """By name, since other servers may run on this host."""
    (line,) = [line for line in real_server.process.output().splitlines() if "opening the bus" in line]
    return json.loads(line)["bus"]


def test_after_a_reset_nothing_is_cached(real_server, bus, capsys):
    def cached():
        return real_server.post([5] * 40, max_tokens=1).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()][1] == 32
    app(["reset-cache", "--bus", bus])
    assert (cached(), "has forgotten" in capsys.readouterr().out) == (0, True)


def test_a_trace_has_the_steps_and_costs_no_member(real_server, bus, processes, tmp_path):
    before, output = {member["id"] for member in real_server.status()["members"]}, tmp_path / "trace.json.gz"
    command = processes.start("profile", "--bus", bus, "--steps", 12, "--output", output)
    until(lambda: "recording" in command.output() or command.poll() is not None)
    until(lambda: real_server.choice("a", max_tokens=6, ignore_eos=True) and command.poll() is not None)
    assert command.returncode == 0
    events = json.loads(gzip.decompress(output.read_bytes()))["traceEvents"]
    assert sum(event["name"].endswith(": 1 sequences, 1 tokens") for event in events) == 12
    assert {member["id"] for member in real_server.status()["members"]} == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--timeout 0.01", "ran no step"), ("--worker absent", "no worker absent"), ("--output .", "cannot write")],
)
def test_a_trace_that_cannot_be_had_ends_with_the_reason(bus, flags, cause):
    with pytest.raises(FatalError, match=cause):
        app(["profile", "--bus", bus, *flags.split()])


def test_a_worker_that_leaves_ends_the_wait():
    visit = SimpleNamespace(
        send=lambda *_: None, messages=lambda _: [ClusterStatus(members=[])], shared=SharedSettings()
    )
    with pytest.raises(FatalError, match="left the bus"):
        _record(visit, "worker", ProfileSettings())


def test_a_private_bus_is_found_when_it_is_the_only_one_open(monkeypatch):
    with ExitStack() as stack:
        monkeypatch.setattr(private_bus, "ROOT", Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))))

        def serve():
            name = stack.enter_context(private_bus.own_bus(BusSettings())).bus
            folder = Path(name.removeprefix("ipc://"))
            return name, folder, stack.enter_context(socket.create_server(f"{folder}/in", family=socket.AF_UNIX))

        serve()[2].close()  # killed
        serve()[1].chmod(0o777)  # anyone may have put that socket there
        with pytest.raises(FatalError, match="no `tokenbus serve`"):
            private_bus.find_bus(BusSettings())
        name = serve()[0]
        assert private_bus.find_bus(BusSettings()).name == name
        serve()
        with pytest.raises(FatalError, match=f"2 servers .*{name}"):
            private_bus.find_bus(BusSettings())
        with pytest.raises(FatalError, match="no connection"):
            app(["reset-cache", "--bus", f"ipc://{private_bus.ROOT}"])
