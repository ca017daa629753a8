import gzip
import json
import tempfile
from types import SimpleNamespace

import pytest

from tests.servers import until
from tokenbus_cli.commands.profile import _record_trace
from tokenbus_cli.main import app
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import ClusterStatus
from tokenbus_common.settings import ProfileSettings, SharedSettings


def member_ids(server):
    return {member["id"] for member in server.status()["members"]}


@pytest.mark.slow
def test_a_trace_has_the_requested_steps_and_no_member_is_lost(real_server, real_bus, processes, tmp_path):
    ids_before = member_ids(real_server)
    output = tmp_path / "trace.json.gz"
    command = processes.start("profile", "--bus", real_bus, "--steps", 12, "--output", output)

    def has_ended_after_a_request():
        real_server.choice("a", max_tokens=6, ignore_eos=True)
        return command.poll() is not None

    until(lambda: "recording" in command.output() or command.poll() is not None)
    until(has_ended_after_a_request)
    assert command.returncode == 0
    events = json.loads(gzip.decompress(output.read_bytes()))["traceEvents"]
    steps = [event for event in events if event["name"].endswith(": 1 sequences, 1 tokens")]
    assert len(steps) == 12
    assert member_ids(real_server) == ids_before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--timeout 0.01", "ran no step"), ("--worker absent", "no worker absent"), ("--output .", "cannot write")],
)
def test_a_trace_that_cannot_be_recorded_fails_with_the_cause(real_bus, flags, cause):
    with pytest.raises(FatalError, match=cause):
        app(["profile", "--bus", real_bus, *flags.split()])


def test_an_output_below_a_file_is_refused_before_anything_is_recorded(tmp_path):
    (tmp_path / "file").touch()
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as empty_bus,
        pytest.raises(FatalError, match=r"cannot write to .* \(--output\)"),
    ):
        app(["profile", "--bus", f"ipc://{empty_bus}", "--output", str(tmp_path / "file/trace.json")])


def test_a_worker_that_leaves_ends_the_wait():
    connection = SimpleNamespace(
        send=lambda receiver, message: None,
        messages=lambda timeout: [ClusterStatus(members=[])],
        shared=SharedSettings(),
    )
    with pytest.raises(FatalError, match="left the bus"):
        _record_trace(connection, "worker", ProfileSettings())
