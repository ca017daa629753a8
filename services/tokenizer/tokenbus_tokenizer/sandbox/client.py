"""The tokenizer's handle on one fork server."""

import itertools
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from tokenbus_common.logs import log
from tokenbus_tokenizer.sandbox.job import EXIT_EXCEPTION, EXIT_LOST, Handler, JobResult, Limits
from tokenbus_tokenizer.sandbox.packets import MAX_PACKET_BYTES, JobExited, KillJob, StartJob

FORK_SERVER_ENV = {
    # A process that forks must not have threads.
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # A second malloc arena would reserve much of a job's limit on address space at once.
    "MALLOC_ARENA_MAX": "1",
}


@dataclass
class JobProcess:
    """`result` is set by the `Sandbox.poll` that learns of the process's end."""

    job_id: int
    limits: Limits
    file: BinaryIO
    result: JobResult | None = None


@dataclass(frozen=True)
class _Server:
    process: subprocess.Popen[bytes]
    control: socket.socket


class Sandbox:
    """Runs jobs through the handler that `load_handler` returns in the fork server. No method waits for a job.

    `load_handler` must be picklable. The fork server starts with the first job, and again if it has ended.
    """

    def __init__(self, load_handler: Callable[[], Handler]) -> None:
        self._load_handler = load_handler
        self._server: _Server | None = None
        self._job_ids = itertools.count()
        self._running: dict[int, JobProcess] = {}

    def warm_up(self) -> None:
        """Starts the fork server ahead of the first job."""
        if self._server:
            return
        control, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with server_end, _memory_file(pickle.dumps(self._load_handler)) as loader:
            process = subprocess.Popen(
                # -P keeps the working directory out of the imports.
                [sys.executable, "-P", "-m", "tokenbus_tokenizer.sandbox.fork_server", str(loader.fileno())],
                stdin=server_end.fileno(),
                pass_fds=[loader.fileno()],
                env=os.environ | FORK_SERVER_ENV,
                process_group=0,  # Ctrl-C is for the tokenizer alone.
            )
        self._server = _Server(process, control)

    def start_job(self, job_input: bytes, limits: Limits) -> JobProcess:
        self.warm_up()
        job = JobProcess(next(self._job_ids), limits, _memory_file(job_input))
        self._running[job.job_id] = job
        self._send(StartJob(job.job_id, limits), fds=[job.file.fileno()])
        return job

    def kill_job(self, job: JobProcess) -> None:
        if job.result is None:
            self._send(KillJob(job.job_id), fds=[])

    def poll(self) -> None:
        """Sets the result of every job that has ended."""
        while self._server:
            try:
                data = self._server.control.recv(MAX_PACKET_BYTES, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if data:
                exited: JobExited = pickle.loads(data)
                self._finish_job(exited.job_id, exited.exit_code)
            else:
                log.warning("a fork server of the tokenizer has ended", pid=self._server.process.pid)
                self.close()

    def close(self) -> None:
        """Ends the fork server, and with it all running jobs."""
        if self._server:
            self._server.control.close()
            self._server.process.kill()
            self._server.process.wait()
            self._server = None
        for job_id in list(self._running):
            self._finish_job(job_id, EXIT_LOST)

    def _send(self, packet: StartJob | KillJob, fds: list[int]) -> None:
        assert self._server
        # The socket never fills up, because only a few jobs run at once and each has two packets at most.
        with suppress(ConnectionError):  # The next poll finds that the server has ended.
            socket.send_fds(self._server.control, [pickle.dumps(packet)], fds)

    def _finish_job(self, job_id: int, exit_code: int) -> None:
        job = self._running.pop(job_id)
        with job.file:
            job.file.seek(0)
            output = job.file.read() if exit_code in (0, EXIT_EXCEPTION) else b""
        if exit_code == EXIT_EXCEPTION:
            log.error("a job of the tokenizer failed", exception=output.decode(errors="replace"))
        job.result = JobResult(exit_code, output, job.limits)


def _memory_file(contents: bytes) -> BinaryIO:
    """Unlike a pipe, a file takes contents of any size without waiting for a reader."""
    file: BinaryIO
    if hasattr(os, "memfd_create"):
        file = os.fdopen(os.memfd_create("tokenbus-job"), "w+b")
    else:  # This Python was built against a glibc older than 2.27.
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(contents)
    file.flush()
    return file
