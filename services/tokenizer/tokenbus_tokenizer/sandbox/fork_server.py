"""The fork server's process: it loads a handler once, and then forks a process for each job.

Its standard input is a socket to the tokenizer, which carries the pickled packets below. Its argument is the
descriptor of a file with the pickled function that loads the handler.
"""

import ctypes
import gc
import os
import pickle
import select
import signal
import socket
import sys
from contextlib import suppress

from tokenbus_tokenizer.sandbox.job import EXIT_EXCEPTION, Handler, run_job
from tokenbus_tokenizer.sandbox.packets import MAX_PACKET_BYTES, JobExited, KillJob, StartJob

PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
_libc = ctypes.CDLL(None)


class ForkServer:
    def __init__(self, control: socket.socket, handler: Handler) -> None:
        self._control = control
        self._handler = handler
        self._pids: dict[int, int] = {}  # of the running jobs, by job id

    def run(self) -> None:
        """Returns when the tokenizer closes the socket."""
        child_exited, wakeup = socket.socketpair()
        wakeup.setblocking(False)
        signal.set_wakeup_fd(wakeup.fileno())
        signal.signal(signal.SIGCHLD, lambda _number, _frame: None)  # Only a handled signal reaches the wakeup socket.
        while True:
            readable, _, _ = select.select([self._control, child_exited], [], [])
            if child_exited in readable:
                child_exited.recv(MAX_PACKET_BYTES)
                self._report_exits()
            if self._control in readable:
                data, fds, _, _ = socket.recv_fds(self._control, MAX_PACKET_BYTES, maxfds=1)
                if not data:
                    return
                self._handle(pickle.loads(data), fds)

    def _handle(self, packet: StartJob | KillJob, fds: list[int]) -> None:
        if isinstance(packet, StartJob):
            self._start_job(packet, job_fd=fds[0])
        elif packet.job_id in self._pids:
            os.kill(self._pids[packet.job_id], signal.SIGKILL)

    def _start_job(self, packet: StartJob, job_fd: int) -> None:
        server_pid = os.getpid()
        pid = os.fork()
        if pid == 0:
            try:
                self._control.close()
                _die_with_parent()
                if os.getppid() == server_pid:  # Otherwise the parent ended before the line above could take effect.
                    run_job(self._handler, job_fd, packet.limits)
            finally:
                os._exit(EXIT_EXCEPTION)  # A job must never return into the server's loop.
        os.close(job_fd)
        self._pids[packet.job_id] = pid

    def _report_exits(self) -> None:
        for job_id, pid in list(self._pids.items()):
            exited_pid, status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                del self._pids[job_id]
                self._control.send(pickle.dumps(JobExited(job_id, os.waitstatus_to_exitcode(status))))


def _die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends, even by SIGKILL."""
    _libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _load_handler(loader_fd: int) -> Handler:
    gc.disable()
    with open(loader_fd, "rb") as loader_file:
        loader_file.seek(0)
        load = pickle.load(loader_file)
    handler: Handler = load()
    gc.freeze()  # A job's collections would otherwise touch, and so copy, every page that it shares with this process.
    gc.enable()
    if hasattr(_libc, "malloc_trim"):  # glibc keeps the memory that parsing a tokenizer has freed.
        _libc.malloc_trim(0)
    return handler


def main() -> None:
    _die_with_parent()
    handler = _load_handler(int(sys.argv[1]))
    with suppress(ConnectionError):  # The tokenizer has ended.
        ForkServer(socket.socket(fileno=0), handler).run()
    os._exit(0)


if __name__ == "__main__":
    main()
