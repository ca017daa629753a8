"""A process's heartbeats, sent from a thread so that they go on through a long step."""

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from tokenbus_common.logs import flush_logs, log
from tokenbus_common.settings import ProcessSettings, SharedSettings

HEARTBEATS_PER_TIMEOUT = 4
BUSY_GRACE_SECONDS = 30.0  # how much longer a process may be silent if it is not frozen, and so may be only busy
STARTUP_GRACE_SECONDS = 120.0  # how much longer a process may be silent until it is ready
EXIT_STUCK = 70


class Heartbeater:
    """Sends heartbeats to the hub, the supervisor and the health file. Ends the process if its main loop is stuck.

    `control_socket` leads to the supervisor, if the process has one.
    """

    def __init__(self, settings: ProcessSettings, control_socket: socket.socket | None = None) -> None:
        self.shared = SharedSettings()  # the defaults hold until the scheduler's settings arrive
        self.ready = False
        self.send_to_hub: Callable[[], None] | None = None
        self._health_file = settings.health_file
        self._control_socket = control_socket
        self._control_lock = threading.Lock()
        self._timeout_extension = 0.0
        # Counted in heartbeat intervals, which leaves out any time in which the whole process was paused.
        self._seconds_without_progress = 0.0
        self._beat_now = threading.Event()
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    @property
    def interval(self) -> float:
        return self.shared.member_timeout / HEARTBEATS_PER_TIMEOUT

    def progress(self) -> None:
        """The main loop calls this on every iteration."""
        self._seconds_without_progress = 0.0

    def set_ready(self, ready: bool) -> None:
        self.ready = ready
        self._beat_now.set()

    def extend_timeout(self, seconds: float) -> None:
        """Tells the supervisor from the caller's thread, since the silence may begin before the next heartbeat."""
        self._timeout_extension = seconds
        self._send_to_supervisor()

    def _run(self) -> None:
        while True:
            self._beat_now.wait(self.interval)
            self._beat_now.clear()
            self._exit_if_stuck()
            if self.send_to_hub:
                self.send_to_hub()
            self._send_to_supervisor()
            self._touch_health_file()

    def _exit_if_stuck(self) -> None:
        if not self.ready:
            self._seconds_without_progress = 0.0
            return
        self._seconds_without_progress += self.interval
        if self._seconds_without_progress > self.shared.step_timeout + 2 * self.interval:
            log.error("stuck for longer than --step-timeout; ending", seconds=self.shared.step_timeout)
            flush_logs()
            os._exit(EXIT_STUCK)

    def _send_to_supervisor(self) -> None:
        if self._control_socket is None:
            return
        with self._control_lock, suppress(OSError):  # the supervisor reports missing heartbeats itself
            heartbeat = {"ready": self.ready, "timeout": self.shared.member_timeout + self._timeout_extension}
            self._control_socket.send(json.dumps(heartbeat).encode() + b"\n", socket.MSG_DONTWAIT)

    def _touch_health_file(self) -> None:
        if self._health_file and self.ready:
            with suppress(OSError):  # the health check reports a stale file itself
                self._health_file.touch()
