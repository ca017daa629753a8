"""A running child as its supervisor sees it: the process, its control socket and its standard error."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

import psutil

from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common.bus.heartbeat import BUSY_GRACE_SECONDS, STARTUP_GRACE_SECONDS
from tokenbus_common.logs import stderr_stream

READ_BYTES = 65536
MAX_PARTIAL_LINE_BYTES = 1 << 20
MAX_TAIL_BYTES = 2000
MAX_TAIL_LINES = 3
STOPPED_STATUSES = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class ChildHandle:
    """Starts a process for `spec`. `readers` has the function to call when one of its descriptors is readable."""

    def __init__(self, spec: ServiceSpec, now: float) -> None:
        self.started_at = now
        self.last_heard = now
        self.heartbeat_timeout = STARTUP_GRACE_SECONDS
        self.has_been_ready = False
        self.fatal_error: str | None = None
        self.lacks_room = False  # whether the fatal error is a NoRoomError
        self._unsent = b""
        self._cpu_seconds_when_overdue: float | None = None
        self._stderr_tail = b""
        self._partial_line = b""
        self._partial_report = b""

        self._control_socket, child_socket = socket.socketpair()
        # -P keeps the working directory out of the child's imports.
        command = [sys.executable, "-P", "-m", "tokenbus_cli.process.child", spec.role]
        with child_socket, ExitStack() as on_failure:
            on_failure.enter_context(self._control_socket)
            # The child gets a process group of its own, so that Ctrl-C reaches only the supervisor.
            self.process = subprocess.Popen(
                command, stdin=child_socket.fileno(), stderr=subprocess.PIPE, process_group=0
            )
            on_failure.pop_all()
        assert self.process.stderr
        self._stderr = self.process.stderr

        self.readers: dict[int, Callable[[], None]] = {
            self._stderr.fileno(): self._relay_stderr,
            self._control_socket.fileno(): self._read_reports,
        }
        for descriptor in self.readers:
            os.set_blocking(descriptor, False)
        self.send_spec(spec)

    def send_spec(self, spec: ServiceSpec) -> None:
        """The first spec starts the service. A later one brings a gateway's plan or a scheduler's adapters."""
        self._unsent += spec.model_dump_json().encode() + b"\n"
        self.flush()

    def flush(self) -> None:
        """Send what the socket takes without waiting. A child that has ended is noticed elsewhere."""
        with suppress(OSError):
            while self._unsent:
                self._unsent = self._unsent[os.write(self._control_socket.fileno(), self._unsent) :]

    def close(self) -> None:
        """Read what the ended process left unread, and close its descriptors."""
        self._relay_stderr()
        if self._partial_line:
            stderr_stream().write(self._partial_line + b"\n")
        self._read_reports()
        self._stderr.close()
        self._control_socket.close()

    def is_hung(self, now: float) -> bool:
        """Whether the process has been silent for too long, and a busy machine does not explain it.

        A process that is short of CPU time uses little of it. One that is stopped, or that computes for a whole
        timeout more without a heartbeat, is not short of it.
        """
        seconds_overdue = now - self.last_heard - self.heartbeat_timeout
        if seconds_overdue <= 0:
            self._cpu_seconds_when_overdue = None
            return False
        if seconds_overdue > BUSY_GRACE_SECONDS:
            return True
        try:
            process = psutil.Process(self.process.pid)
            is_stopped = process.status() in STOPPED_STATUSES
            cpu_times = process.cpu_times()
        except (psutil.Error, OSError):
            return False
        cpu_seconds = cpu_times.user + cpu_times.system
        if self._cpu_seconds_when_overdue is None:
            self._cpu_seconds_when_overdue = cpu_seconds
        is_spinning = cpu_seconds - self._cpu_seconds_when_overdue > self.heartbeat_timeout
        return is_stopped or is_spinning

    def describe_exit(self) -> str:
        returncode = self.process.returncode
        if returncode >= 0:
            return f"exit status {returncode}"
        signal_names = {signum.value: signum.name for signum in signal.Signals}  # real-time signals have none
        return f"signal {signal_names.get(-returncode, -returncode)}"

    def last_output(self) -> list[str]:
        """The last few lines of standard error."""
        lines = self._stderr_tail.decode(errors="replace").strip().splitlines()
        return lines[-MAX_TAIL_LINES:]

    def _relay_stderr(self) -> None:
        """Passes on whole lines, so that those of two children do not mix."""
        for data in _read_available(self._stderr.fileno()):
            self._stderr_tail = (self._stderr_tail + data)[-MAX_TAIL_BYTES:]
            data = self._partial_line + data
            end = 1 + max(data.rfind(b"\n"), data.rfind(b"\r"))  # a progress bar has only "\r"
            if len(data) - end > MAX_PARTIAL_LINE_BYTES:
                end = len(data)
            self._partial_line = data[end:]
            stderr_stream().write(data[:end])

    def _read_reports(self) -> None:
        for data in _read_available(self._control_socket.fileno()):
            self.last_heard = time.monotonic()
            *lines, self._partial_report = (self._partial_report + data).split(b"\n")
            for line in lines:
                report = json.loads(line)
                if "fatal" in report:
                    self.fatal_error = report["fatal"]
                    self.lacks_room = report.get("lacks_room", False)
                elif report["ready"]:
                    self.has_been_ready = True
                    self.heartbeat_timeout = report["timeout"]


def _read_available(descriptor: int) -> Iterator[bytes]:
    with suppress(BlockingIOError, ConnectionResetError):
        while data := os.read(descriptor, READ_BYTES):
            yield data
