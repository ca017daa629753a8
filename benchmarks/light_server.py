"""A `tokenbus serve` of the light services, with a fake worker."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from benchmarks.server import MODEL, Server, serving


@contextmanager
def light_server(seconds_per_step: float = 0) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A Unix socket's path must be short.
        bus = f"ipc://{folder}"
        command = [sys.executable, "-m", "benchmarks.fake_worker", bus, str(seconds_per_step)]
        with subprocess.Popen(command) as worker:
            try:
                with serving(MODEL, f"--workers 0 --bus {bus}") as server:
                    yield server
            finally:
                worker.terminate()


def service_processes(server: Server) -> dict[str, psutil.Process]:
    """The processes of the light services, by role."""
    with server.http_client() as http:
        members = http.get("/status").json()["members"]
    return {member["role"]: psutil.Process(member["pid"]) for member in members if member["role"] != "worker"}
