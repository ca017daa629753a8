"""Running a command under a time limit, and leaving none of its processes behind."""

import os
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

KILL_SECONDS = 10  # A process that is stuck in the GPU's driver may outlast SIGKILL.


def run_in_session(command: list[str], env: Mapping[str, str], log_file: Path, seconds: float) -> int | None:
    """The exit status, or None if the time ran out. A server's processes each have a group, but share the session."""
    with log_file.open("w") as log:
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _kill_session(process.pid)
        process.poll()


def _kill_session(session_id: int) -> None:
    """Waits for the processes to end, since the next part needs their GPU memory."""
    deadline = time.monotonic() + KILL_SECONDS
    while time.monotonic() < deadline and (members := _session_members(session_id)):
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        time.sleep(0.05)


def _session_members(session_id: int) -> list[psutil.Process]:
    members = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) != session_id:
                continue
            process = psutil.Process(pid)
            # A process shows as a zombie once its first thread has ended, while others may still hold its memory.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                members.append(process)
    return members
