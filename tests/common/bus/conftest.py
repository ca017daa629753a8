import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.servers import Process, free_ports, until

ROOT = Path(__file__).parents[3]


class ScriptedProcess(Process):
    def run(self, statement):
        self.stdin.write(statement.encode() + b"\n")
        self.stdin.flush()

    def wait_for(self, text):
        until(lambda: text in self.output())


@pytest.fixture
def start_service(tmp_path):
    """Starts a scripted_service. The services of one test share a bus, and `shared` is for the scheduler."""
    port, _ = free_ports(2)
    with ExitStack() as stack:

        def start(role, *, bus=None, process=None, loading="", **shared):
            settings = {
                "role": role,
                "bus": bus or {"bus": f"tcp://127.0.0.1:{port}"},
                "shared": {"member_timeout": 1, **shared},
                "process": process or {},
                "loading": loading,
            }
            command = [sys.executable, "-m", "tests.common.bus.scripted_service", json.dumps(settings)]
            log = tmp_path / f"{role}.log"
            with log.open("w") as file:
                service = ScriptedProcess(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=file, stderr=file)
            service.log = log
            stack.enter_context(service)
            stack.callback(lambda: print(service.output()))  # shown when a test fails
            stack.callback(lambda: service.poll() is None and service.kill())
            return service

        yield start
