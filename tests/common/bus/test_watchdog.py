"""A process whose main thread is stuck ends itself."""

import pytest

from tokenbus_common.bus.heartbeat import EXIT_STUCK

TIMEOUT = 45
SHORT_LOAD_TIMEOUT = {"load_timeout": 0.5}


def test_a_hang_in_a_step_ends_the_process(start_service):
    hub = start_service("scheduler", step_timeout=0.5)
    member = start_service("worker", loading="time.sleep(1.5)")  # --step-timeout does not apply to loading
    hub.wait_for("is ready")
    member.run("hang()")
    assert member.wait(TIMEOUT) == EXIT_STUCK
    assert "--step-timeout" in member.output()
    assert "in hang" in member.output()


def test_a_hang_in_loading_ends_the_process(start_service):
    start_service("scheduler")
    member = start_service("worker", process=SHORT_LOAD_TIMEOUT, loading="hang()")
    assert member.wait(TIMEOUT) == EXIT_STUCK
    assert "--load-timeout" in member.output()


@pytest.mark.slow
def test_a_hang_in_loading_that_holds_the_gil_ends_the_process(start_service):
    start_service("scheduler")
    member = start_service("worker", process=SHORT_LOAD_TIMEOUT, loading="time.sleep(0.1); hold_gil(3600)")
    assert member.wait(TIMEOUT) != 0
    assert "in hold_gil" in member.output()


def test_neither_a_slow_download_nor_a_late_scheduler_counts_as_a_hang(start_service):
    slow_download = """
import types
sys.modules["huggingface_hub"] = types.SimpleNamespace(hf_hub_download=lambda *_, **__: time.sleep(3) or "weights")
from tokenbus_common.model.download import fetch_file
fetch_file("someone/model", None, "weights", None)
"""
    member = start_service("worker", process=SHORT_LOAD_TIMEOUT, loading=slow_download)
    member.wait_for("waiting for the scheduler")
    hub = start_service("scheduler")
    hub.wait_for("is ready")
    assert member.poll() is None
