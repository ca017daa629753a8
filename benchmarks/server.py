"""A `tokenbus serve` of a benchmark's own."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def serving(model: str, flags: str = "") -> Iterator[tuple[str, int]]:
    """Its URL and its pid, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        port, zmq_port = one.getsockname()[1], other.getsockname()[1]
    flags, url = f"{flags} --log-level error --port {port} --zmq-port {zmq_port}", f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "tokenbus_cli", "serve", model, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server, httpx.Client(trust_env=False) as http:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get(f"{url}/health").is_success:
                        break
                time.sleep(0.1)
            else:
                sys.exit("the server did not start")
            yield url, server.pid
        finally:
            server.terminate()
