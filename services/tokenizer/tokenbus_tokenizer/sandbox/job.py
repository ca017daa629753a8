"""One job: its limits, how its process enforces them, and its result."""

import os
import resource
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tokenbus_common.errors import RequestError

Handler = Callable[[bytes], bytes]  # from a job's input to its output

EXIT_EXCEPTION = 1  # The handler raised, and the output is the traceback.
EXIT_OUT_OF_MEMORY = 2
EXIT_LOST = 3  # The fork server ended while the job was running.


@dataclass(frozen=True)
class Limits:
    cpu_seconds: float  # Processor time, so that a busy machine fails no job.
    memory_bytes: int  # On top of what the fork server has loaded.
    stack_bytes: int


@dataclass(frozen=True)
class JobResult:
    exit_code: int  # Negative for a process that a signal ended, as in `subprocess`.
    output: bytes
    limits: Limits

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0

    @property
    def hit_cpu_limit(self) -> bool:
        return self.exit_code == -signal.SIGPROF

    @property
    def was_lost(self) -> bool:
        """Whether the job or its fork server was ended from outside, which says nothing about the job's input."""
        return self.exit_code in (EXIT_LOST, -signal.SIGKILL, -signal.SIGTERM)

    def error(self, work: str) -> RequestError:
        """Why the job failed, for the client. `work` says what the job was doing, as in "compiling the grammar"."""
        limits = self.limits
        if self.hit_cpu_limit:
            return RequestError(f"{work} takes more than the limit of {limits.cpu_seconds:.2g} s of processor time")
        if self.exit_code in (EXIT_OUT_OF_MEMORY, -signal.SIGABRT):  # Rust aborts when an allocation fails.
            return RequestError(f"{work} takes more than the limit of {limits.memory_bytes >> 20} MiB of memory")
        if self.exit_code == -signal.SIGSEGV:
            return RequestError(f"{work} overflows a stack of {limits.stack_bytes >> 20} MiB: it is nested too deeply")
        return RequestError(f"{work} failed in the tokenizer", "internal")


def run_job(handler: Handler, job_fd: int, limits: Limits) -> NoReturn:
    """The whole life of a job's process. The file holds the input, and the output takes its place."""
    # Rust reports an abort on standard error, which is the server's log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # Only a new thread can be given a stack of a chosen size.
    threading.stack_size(limits.stack_bytes)
    thread = threading.Thread(target=_run_and_exit, args=(handler, job_fd, limits))
    thread.start()
    thread.join()
    os._exit(EXIT_OUT_OF_MEMORY)  # Reached only if the thread could not even write its output.


def _run_and_exit(handler: Handler, job_fd: int, limits: Limits) -> NoReturn:
    with open(job_fd, "r+b") as job_file:
        try:
            job_file.seek(0)
            job_input = job_file.read()
            _enforce(limits)
            output = handler(job_input)
            exit_code = 0
        except MemoryError:
            output = b""
            exit_code = EXIT_OUT_OF_MEMORY
        except BaseException:  # A panic in Rust is not an Exception.
            output = traceback.format_exc().encode(errors="replace")
            exit_code = EXIT_EXCEPTION
        job_file.seek(0)
        job_file.truncate()
        job_file.write(output)
    os._exit(exit_code)


def _enforce(limits: Limits) -> None:
    num_mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    _lower_rlimit(resource.RLIMIT_AS, num_mapped_pages * resource.getpagesize() + limits.memory_bytes)
    _lower_rlimit(resource.RLIMIT_CORE, 0)
    # RLIMIT_CPU counts only whole seconds. This timer's SIGPROF ends the process wherever it is, native code included.
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)


def _lower_rlimit(kind: int, limit: int) -> None:
    current_limit, _ = resource.getrlimit(kind)
    if current_limit == resource.RLIM_INFINITY or limit < current_limit:
        resource.setrlimit(kind, (limit, limit))
