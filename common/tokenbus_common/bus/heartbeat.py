"""A process's signs of life, given from a thread so that they go on through a long step."""

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from tokenbus_common.logs import log
from tokenbus_common.settings import ProcessSettings, SharedSettings

BEATS_PER_TIMEOUT = 4
STARTUP_GRACE_SECONDS = 120.0  # further seconds of silence that are allowed to a process until it is ready
EXIT_STUCK = 70


class Heartbeater:
    """Beats to the bus, the supervisor and the health file, and ends the process if its main loop is stuck."""

    def __init__(self, settings: ProcessSettings, lifeline: socket.socket | None = None) -> None:
        self.shared = SharedSettings()
        self.ready = False
        self.on_beat: Callable[[], None] | None = None
        self._health_file, self._lifeline = settings.health_file, lifeline
        self._stuck_for = 0.0  # counted in beats, so that time in which the whole process stood still is left out
        self._excused, self._telling = 0.0, threading.Lock()
        self._hurry = threading.Event()
        threading.Thread(target=self._run, name="pulse", daemon=True).start()

    @property
    def interval(self) -> float:
        return self.shared.member_timeout / BEATS_PER_TIMEOUT

    def progress(self) -> None:
        self._stuck_for = 0.0

    def set_ready(self, ready: bool) -> None:
        self.ready = ready
        self._hurry.set()

    def extend_timeout(self, seconds: float) -> None:
        """From the caller's thread, since the silence may begin before the next beat."""
        self._excused = seconds
        self._tell_supervisor()

    def _tell_supervisor(self) -> None:
        with self._telling, suppress(OSError):  # if it misses these beats, it reports that
            if self._lifeline:
                line = json.dumps({"ready": self.ready, "timeout": self.shared.member_timeout + self._excused}) + "\n"
                self._lifeline.send(line.encode(), socket.MSG_DONTWAIT)

    def _run(self) -> None:
        while True:
            self._hurry.wait(self.interval)
            self._hurry.clear()
            self._stuck_for = self._stuck_for + self.interval if self.ready else 0.0
            if self._stuck_for > self.shared.step_timeout + 2 * self.interval:
                log.error("stuck for longer than --step-timeout; ending", seconds=self.shared.step_timeout)
                os._exit(EXIT_STUCK)
            if beat := self.on_beat:
                beat()
            self._tell_supervisor()
            with suppress(OSError):  # whoever misses these beats reports it
                if self._health_file and self.ready:
                    self._health_file.touch()
