"""When the supervisor starts a child again, and when it gives up."""

import errno
import subprocess

import pytest

from tests.servers import until
from tokenbus_cli.process.child_group import MAX_FAILED_STARTS
from tokenbus_common.errors import FatalError

MANY_STARTS = MAX_FAILED_STARTS + 2
TIMEOUT = 45


def assert_keeps_restarting(children, running, role, group=1):
    until(lambda: running.done() or children.num_starts(role, group) >= MANY_STARTS)
    assert not running.done(), running.exception()


def test_a_child_that_can_never_start_is_given_up_with_its_signal_and_last_output(children):
    script = "os.write(2, b'out of luck\\n'); die()"
    with (
        children.supervise(["detokenizer"], script) as running,
        pytest.raises(FatalError, match=r"detokenizer has failed to start 5 times.*SIGKILL.*out of luck"),
    ):
        running.result(TIMEOUT)


def test_a_group_with_a_rank_that_can_never_start_is_given_up(children):
    with (
        children.supervise(["worker"], "die() if rank else beat(ready=False)", tensor_parallel=2) as running,
        pytest.raises(FatalError, match="worker has failed to start"),
    ):
        running.result(TIMEOUT)


def test_a_fatal_error_ends_a_server_that_has_never_been_ready(children):
    with (
        children.supervise(["worker"], "report(fatal='no room'); die()") as running,
        pytest.raises(FatalError, match=r"^no room$"),
    ):
        running.result(TIMEOUT)
    assert children.num_starts("worker") == 1


@pytest.mark.parametrize("failure", ["die()", "report(fatal='no room'); die()", "die(signal.SIGRTMIN + 1)"])
def test_a_server_that_has_been_ready_never_gives_up(children, failure):
    script = f"""
if number == 1:
    report(ready=True, timeout=60)
    while not starts.with_name("health").exists():
        time.sleep(0.01)
{failure}
"""
    with children.supervise(["worker"], script) as running:
        assert_keeps_restarting(children, running, "worker")


def test_a_server_is_ready_with_one_worker_of_two(children):
    with children.supervise(["worker"], "die() if group == 2 else beat()", workers=2) as running:
        assert_keeps_restarting(children, running, "worker", group=2)
        assert children.announced.wait(TIMEOUT)
        assert children.health_file.exists()


def test_a_worker_that_keeps_dying_does_not_end_another_that_is_still_loading(children):
    with children.supervise(["worker"], "die() if group == 2 else beat(ready=False)", workers=2) as running:
        assert_keeps_restarting(children, running, "worker", group=2)
        assert not children.announced.is_set()
        assert not children.health_file.exists()


def test_a_process_that_cannot_be_created_is_tried_again(children, monkeypatch):
    errors = [OSError(errno.ENOMEM, "Cannot allocate memory")] * 2
    real_popen = subprocess.Popen

    def popen(*arguments, **options):
        if errors:
            raise errors.pop()
        return real_popen(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", popen)
    with children.supervise(["worker"], "beat()") as running:
        until(lambda: running.done() or children.announced.is_set())
        assert not running.done(), running.exception()
