"""`launch`: a private server in a child process, which ends with its client or with this process.

The server's standard input is a control socket. The server writes one line of JSON to it when it is ready, and stops
when the socket closes, which the kernel sees to however this process ends.
"""

import importlib.util
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tokenbus.client import Client
from tokenbus.errors import LaunchError

SERVER_PACKAGE = "tokenbus_cli"
DEFAULT_FLAGS = {"log_level": "warning", "graceful_termination_timeout": 0}
# These variables say where another server is, what it serves and who may use it. The server inherits all others.
OTHER_SERVER_VARIABLES = re.compile(r"TOKENBUS_(HOST|PORT|ZMQ_PORT|METRICS_PORT|BUS|.*_KEY|SSL_.*|HEALTH_FILE|CONFIG)")
FATAL_PREFIX = "tokenbus: "  # The command's last message begins so, when it cannot go on.
STOP_TIMEOUT_SECONDS = 15.0
MAX_TAIL_LINES = 20


def launch(model: str | os.PathLike[str], **flags: Any) -> "LaunchedClient":
    """Start a server for a Hub id or a folder, and return its client once it is ready.

    `flags` are those of `tokenbus serve`, with underscores. A list repeats its flag, a dict becomes NAME=VALUE,...,
    and None keeps the default. Raises LaunchError, with the cause, if the server does not start.
    """
    if importlib.util.find_spec(SERVER_PACKAGE) is None:
        raise LaunchError(
            "launch needs the server, and only the client is installed: replace the package tokenbus-client by "
            "tokenbus, or connect to a running server with Client(address)"
        )
    given_flags = {name: value for name, value in flags.items() if value is not None}
    server = _ServerProcess(os.fspath(model), DEFAULT_FLAGS | given_flags)
    try:
        return LaunchedClient(server)
    except BaseException:  # Ctrl-C too
        server.stop()
        raise


class LaunchedClient(Client):
    """A `Client` that owns its server. Closing it stops the server, and waits for its processes to end.

    Other clients reach the server at `address` (the SDK's port) or `url` (HTTP), with `api_key`.
    """

    def __init__(self, server: "_ServerProcess") -> None:
        ready = server.wait_until_ready()
        self.address: str = ready["address"]
        self.url: str = ready["url"]
        self.api_key: str | None = ready["api_key"]
        self.pid = server.pid
        super().__init__(self.address, api_key=self.api_key, server_key=ready["server_key"])
        self._stop_server = weakref.finalize(self, server.stop)

    def close(self) -> None:
        super().close()
        self._stop_server()


class _ServerProcess:
    def __init__(self, model: str, flags: dict[str, Any]) -> None:
        self._drain_seconds = float(flags["graceful_termination_timeout"])
        # -P keeps the working directory out of the server's imports.
        command = [sys.executable, "-P", "-m", SERVER_PACKAGE, "serve", f"--model={model}", "--launched"]
        self._control_socket, server_socket = socket.socketpair()
        self._control_socket.setblocking(True)  # The program may have set a default timeout.
        server_socket.setblocking(True)
        _control_sockets.add(self._control_socket)
        with server_socket:
            # In a session of its own, the server outlives a Ctrl-C that this program catches.
            self._process = subprocess.Popen(
                [*command, *_arguments(flags)],
                stdin=server_socket.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={name: value for name, value in os.environ.items() if not OTHER_SERVER_VARIABLES.fullmatch(name)},
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._last_lines: deque[str] = deque(maxlen=MAX_TAIL_LINES)
        self._fatal_message = ""
        self._log_thread = threading.Thread(target=self._relay_log, name="tokenbus-log", daemon=True)
        self._log_thread.start()

    def wait_until_ready(self) -> dict[str, Any]:
        with self._control_socket.makefile("rb") as reports:
            line = reports.readline()
        if line:
            return dict(json.loads(line))
        self.stop()
        cause = self._fatal_message.removeprefix(FATAL_PREFIX)
        if not cause:
            status = self._process.returncode
            ending = f"signal {-status}" if status < 0 else f"exit status {status}"
            cause = f"it ended with {ending}\n{''.join(self._last_lines)}"
        raise LaunchError(f"the server did not start: {cause.strip()}")

    def stop(self) -> None:
        """In the child of a fork this does nothing: the socket is closed, and the server is no child to wait for."""
        self._control_socket.close()
        try:
            self._process.wait(self._drain_seconds + STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()  # Its services end with it.
            self._process.wait()
        # Every process of the server holds the log's pipe, so the log ends with the last of them.
        if threading.current_thread() is not self._log_thread:
            self._log_thread.join(STOP_TIMEOUT_SECONDS)

    def _relay_log(self) -> None:
        assert self._process.stdout
        # With newline="", the carriage return of a download's progress bar ends a line, and is kept.
        with io.TextIOWrapper(self._process.stdout, encoding="utf-8", errors="replace", newline="") as log:
            for line in log:
                if self._fatal_message or line.startswith(FATAL_PREFIX):
                    self._fatal_message += line
                    continue
                self._last_lines.append(line)
                with suppress(OSError, ValueError):  # Standard error may be closed.
                    print(line, end="", file=sys.stderr, flush=True)


def _arguments(flags: dict[str, Any]) -> Iterator[str]:
    for name, value in flags.items():
        if isinstance(value, Mapping):
            value = ",".join(f"{key}={item}" for key, item in value.items())
        values = value if isinstance(value, list | tuple) else [value]
        for each in values:
            yield f"--{name.replace('_', '-')}={each}"


_control_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_control_sockets() -> None:
    """A forked child's copy of a socket would keep the server running after the parent has closed its own."""
    for control_socket in _control_sockets:
        control_socket.close()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_close_control_sockets)
