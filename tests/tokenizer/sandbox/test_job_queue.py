import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.servers import is_alive, until
from tests.tokenizer.sandbox import handlers
from tokenbus_tokenizer.sandbox.client import Sandbox
from tokenbus_tokenizer.sandbox.job import Limits
from tokenbus_tokenizer.sandbox.job_queue import JobQueue

LIMITS = Limits(cpu_seconds=0.3, memory_bytes=64 << 20, stack_bytes=1 << 20)


@pytest.fixture(scope="module", autouse=True)
def _children_can_import_the_handlers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
        yield


@pytest.fixture(scope="module")
def queue():
    with closing(Sandbox(handlers.load)) as sandbox:
        yield JobQueue(sandbox, max_running=1)


def run(queue, job_input):
    queue.submit("job", job_input, LIMITS)
    return until(queue.poll)["job"]


def fork_server(queue):
    return psutil.Process(int(run(queue, b"parent").output))


def test_a_job_takes_and_returns_more_than_a_pipe_holds(queue):
    assert run(queue, b"a" * 1_000_000).output == b"A" * 1_000_000


@pytest.mark.parametrize(
    ("job_input", "code", "cause"),
    [
        (b"spin", "invalid_request", "0.3 s of processor time"),
        (b"allocate", "invalid_request", "64 MiB of memory"),
        (b"segfault", "invalid_request", "stack of 1 MiB"),
        (b"raise", "internal", "failed"),
    ],
)
def test_a_job_that_fails_names_its_cause_and_leaves_the_fork_server_running(queue, job_input, code, cause):
    server = fork_server(queue)
    error = run(queue, job_input).error("the work")
    assert error.code == code
    assert cause in str(error)
    assert fork_server(queue) == server


def test_time_off_the_processor_does_not_count(queue):
    assert run(queue, b"nap").succeeded


def test_a_cancel_kills_a_running_job_and_drops_a_waiting_one(queue):
    server = fork_server(queue)
    queue.submit("running", b"hang", LIMITS)
    queue.submit("waiting", b"hang", LIMITS)
    (process,) = until(server.children)
    queue.cancel("waiting")
    queue.cancel("running")
    assert queue.num_bytes == 0
    queue.submit("running", b"again", LIMITS)  # The key is free, though the process may not have ended yet.
    assert until(queue.poll)["running"].output == b"AGAIN"
    assert not is_alive(process)
    assert not queue.is_busy


def test_a_fork_server_that_was_killed_is_replaced(queue):
    server = fork_server(queue)
    server.kill()
    assert fork_server(queue) != server


def test_a_job_that_was_killed_from_outside_runs_once_more(queue):
    server = fork_server(queue)
    queue.submit("job", b"hang", LIMITS)
    (first,) = until(server.children)
    first.kill()

    def new_processes():
        assert queue.poll() == {}
        return set(server.children()) - {first}

    (second,) = until(new_processes)
    second.kill()
    assert until(queue.poll)["job"].error("the work").code == "internal"


def test_jobs_run_on_a_python_that_was_built_without_memfd_create(queue, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert run(queue, b"a").output == b"A"


def test_a_fork_server_that_cannot_load_fails_the_job():
    with closing(Sandbox(handlers.fail_to_load)) as sandbox:
        assert run(JobQueue(sandbox, max_running=1), b"a").error("the work").code == "internal"


OWNER_SCRIPT = """
import sys
from tests.tokenizer.sandbox import handlers
from tokenbus_tokenizer.sandbox.client import Sandbox
from tokenbus_tokenizer.sandbox.job import Limits

sandbox = Sandbox(handlers.load)
sandbox.start_job(b"hang", Limits(1, 64 << 20, 1 << 20))
sys.stdin.read()
"""


def test_the_fork_server_and_its_jobs_end_when_their_owner_is_killed():
    with subprocess.Popen([sys.executable, "-c", OWNER_SCRIPT], stdin=subprocess.PIPE) as owner:
        (server,) = until(psutil.Process(owner.pid).children)
        (job,) = until(server.children)
        owner.send_signal(signal.SIGKILL)
        until(lambda: not is_alive(server) and not is_alive(job))


def test_a_tenant_does_not_wait_behind_the_backlog_of_another(queue):
    for key in ("a1", "a2", "a3", "b1"):
        queue.submit(key, b"a", LIMITS, tenant=key[0])
    assert queue.num_bytes_of("a") == 3
    assert [key for _ in range(4) for key in until(queue.poll)] == ["a1", "b1", "a2", "a3"]
