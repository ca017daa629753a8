"""A gateway of the next version on a real bus of this one."""

import subprocess
import sys

import pytest

from tests.servers import COMMAND, free_ports

# The next version's protocol is one up, and its requests have a new field. The arguments begin with COMMAND.
NEXT_VERSION = f"""
import sys
from pydantic.fields import FieldInfo
from tokenbus_common.protocol import control, request
control.PROTOCOL += 1
request.SamplingParams.__annotations__["novelty"] = float
request.SamplingParams.model_fields["novelty"] = FieldInfo.from_annotated_attribute(float, 0.0)
request.SamplingParams.model_rebuild(force=True)
del sys.argv[1:{1 + len(COMMAND)}]
from tokenbus_cli.main import main
main()
"""


@pytest.mark.slow
def test_a_gateway_one_version_ahead_is_served_and_its_scheduler_is_replayed(processes, tiny_model, tmp_path):
    bus = ["--bus", f"tcp://127.0.0.1:{free_ports(2)[0]}"]
    next_version = [sys.executable, "-c", NEXT_VERSION]
    scheduler = processes.start("scheduler", tiny_model, "--record", tmp_path / "records", *bus)
    worker = processes.start("worker", "--device", "cpu", "--threads", 1, *bus)
    processes.start("tokenizer", *bus)
    processes.start("detokenizer", *bus)
    gateway = processes.gateway("gateway", *bus, prefix=next_version).ready()
    assert "the bus is one version back" in gateway.process.output()
    member_ids = [member["id"] for member in gateway.status()["members"]]

    text = gateway.choice("Hello", max_tokens=4, seed=0)["text"]
    refusal = gateway.post("Hello", novelty=0.5)
    assert refusal.status_code == 400
    assert "novelty: this field is not supported until" in refusal.json()["error"]["message"]
    assert gateway.choice("Hello", max_tokens=4, seed=0, novelty=0)["text"] == text
    assert [member["id"] for member in gateway.status()["members"]] == member_ids

    assert processes.start("reset-cache", *bus, prefix=next_version).wait(60) == 0
    assert "speaks bus protocol" in processes.failure("detokenizer", *bus, prefix=next_version)

    scheduler.terminate()
    scheduler.wait(60)
    (record,) = (tmp_path / "records").iterdir()
    replay = subprocess.run([*COMMAND, "replay", record], capture_output=True, text=True, check=True)
    assert f"pid {worker.pid}) is ready" in replay.stdout
    assert "the scheduler was stopped" in replay.stdout
    assert replay.stdout.splitlines()[-1].startswith("all ")
