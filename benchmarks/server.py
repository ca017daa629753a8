"""Starts and stops a `tokenbus serve` for a benchmark."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TextIO

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = "127.0.0.1"
REQUEST_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Server:
    http_url: str
    sdk_url: str
    pid: int  # The supervisor's.

    def http_client(self) -> httpx.Client:
        return httpx.Client(base_url=self.http_url, timeout=REQUEST_TIMEOUT_SECONDS, trust_env=False)

    def members(self, role: str) -> list[dict[str, Any]]:
        with self.http_client() as http:
            return [member for member in http.get("/status").json()["members"] if member["role"] == role]

    def wait_for_workers(self, num_workers: int) -> None:
        while len(self.members("worker")) < num_workers:
            time.sleep(0.1)


@contextmanager
def serving(model: str, flags: str = "", stderr: TextIO | None = None) -> Iterator[Server]:
    """Yields once the server is healthy."""
    with _reserved_port() as http_port, _reserved_port() as sdk_port:
        flags += f" --log-level error --port {http_port} --zmq-port {sdk_port}"
        command = [sys.executable, "-m", "tokenbus_cli", "serve", model, *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr) as process:
            try:
                server = Server(f"http://{HOST}:{http_port}", f"tcp://{HOST}:{sdk_port}", process.pid)
                _wait_until_healthy(server, process)
                yield server
            finally:
                process.terminate()


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Linux gives a bound port to nobody who asks for a free one, yet lets the server listen on it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        yield reservation.getsockname()[1]


def _wait_until_healthy(server: Server, process: subprocess.Popen[bytes]) -> None:
    with server.http_client() as http:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if http.get("/health").is_success:
                    return
            time.sleep(0.1)
    sys.exit("the server did not start")
