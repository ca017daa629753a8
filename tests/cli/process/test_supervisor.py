import psutil
import pytest

from tests.servers import until
from tokenbus_cli.process import supervisor
from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import BusSettings, ProcessSettings


def test_a_child_that_can_never_start_is_given_up_with_its_signal_and_last_output(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'out of luck\\n'); os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(supervisor.signal, "signal", lambda *_: None)
    spec = ServiceSpec(role="detokenizer", process=ProcessSettings(), bus=BusSettings())
    with pytest.raises(FatalError, match=r"detokenizer has failed to start 5 times.*SIGKILL.*out of luck"):
        supervisor.Supervisor([spec]).run(on_ready=print)


def test_no_child_outlives_a_killed_supervisor_not_even_a_frozen_one(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu").ready()
    children = server.process.children()
    children[0].suspend()
    server.process.kill()
    until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
