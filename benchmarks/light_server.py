"""A `tokenbus serve` whose only worker is the stand-in."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import psutil

from benchmarks.server import MODEL, serving


@dataclass(frozen=True)
class LightServer:
    http: str
    sdk: str
    processes: dict[str, psutil.Process]  # by role


@contextmanager
def light_server(seconds_per_step: float = 0) -> Iterator[LightServer]:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a Unix socket's path must be short
        command = [sys.executable, "-m", "benchmarks.stand_in", f"ipc://{folder}", str(seconds_per_step)]
        with subprocess.Popen(command) as worker:
            try:
                with serving(MODEL, f"--workers 0 --bus ipc://{folder}") as (url, pid):
                    members = httpx.get(f"{url}/status", trust_env=False).json()["members"]
                    processes = {member["role"]: psutil.Process(member["pid"]) for member in members}
                    sockets = processes["gateway"].net_connections()
                    listening = [each.laddr[1] for each in sockets if each.laddr and each.status == psutil.CONN_LISTEN]
                    (port,) = set(listening) - {httpx.URL(url).port}
                    yield LightServer(url, f"tcp://127.0.0.1:{port}", {**processes, "supervisor": psutil.Process(pid)})
            finally:
                worker.terminate()
