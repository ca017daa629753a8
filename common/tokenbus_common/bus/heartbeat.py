"""A process's heartbeats, sent from a thread so that they go on through a long step."""

import faulthandler
import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tokenbus_common.logs import flush_logs, log, stderr_stream
from tokenbus_common.settings import ProcessSettings, SharedSettings
from tokenbus_common.watchdog import Watchdog, main_thread_stack

HEARTBEATS_PER_TIMEOUT = 4
BUSY_GRACE_SECONDS = 30.0  # how much longer a process may be silent if it is not frozen, and so may be only busy
STARTUP_GRACE_SECONDS = 120.0  # how much longer a process may be silent until it is ready
EXIT_STUCK = 70


@dataclass(eq=False)
class BusState:
    """A process's standing on one bus. Only a gateway is on several."""

    shared: SharedSettings = field(default_factory=SharedSettings)  # The defaults hold until a scheduler's arrive.
    ready: bool = False
    send_heartbeat: Callable[[], None] | None = None


class Heartbeater:
    """Sends heartbeats to the hubs, the supervisor and the health file. Ends the process if its main loop is stuck.

    `control_socket` leads to the supervisor, if the process has one.
    """

    def __init__(self, settings: ProcessSettings, control_socket: socket.socket | None = None) -> None:
        self.buses: tuple[BusState, ...] = ()  # replaced whole, since the thread reads it
        self._health_file = settings.health_file
        self._control_socket = control_socket
        self._control_lock = threading.Lock()
        self._timeout_extension = 0.0
        self._load_timeout = settings.load_timeout
        self._watchdog = Watchdog()
        self._beat_now = threading.Event()
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    @property
    def shared(self) -> SharedSettings:
        """The settings of the bus that needs the most heartbeats."""
        return min(
            (bus.shared for bus in self.buses), key=lambda shared: shared.member_timeout, default=SharedSettings()
        )

    @property
    def ready(self) -> bool:
        return any(bus.ready for bus in self.buses)

    @property
    def interval(self) -> float:
        return self.shared.member_timeout / HEARTBEATS_PER_TIMEOUT

    def progress(self) -> None:
        """The main loop calls this on every iteration."""
        self._watchdog.progress()

    def add_bus(self) -> BusState:
        bus = BusState()
        self.buses = (*self.buses, bus)
        return bus

    def remove_bus(self, bus: BusState) -> None:
        self.buses = tuple(other for other in self.buses if other is not bus)

    def set_ready(self, bus: BusState, ready: bool) -> None:
        self._watchdog.progress()
        bus.ready = ready
        self._beat_now.set()

    def extend_timeout(self, seconds: float) -> None:
        """Tells the supervisor from the caller's thread, since the silence may begin before the next heartbeat."""
        self._timeout_extension = seconds
        self._send_to_supervisor()

    def _run(self) -> None:
        while True:
            self._arm_native_watchdog()
            self._beat_now.wait(self.interval)
            self._beat_now.clear()
            self._exit_if_stuck()
            for bus in self.buses:
                if bus.send_heartbeat:
                    bus.send_heartbeat()
            self._send_to_supervisor()
            self._touch_health_file()

    def _exit_if_stuck(self) -> None:
        ready = self.ready  # read before the check, so that the time of loading never counts against a step
        flag = "--step-timeout" if ready else "--load-timeout"
        timeout = self.shared.step_timeout if ready else self._load_timeout
        if self._watchdog.check(self.interval) <= timeout + self.interval:
            return
        log.error(f"stuck for longer than {flag}; ending", seconds=timeout, frames=main_thread_stack())
        if not ready:
            self._report({"fatal": f"loading took longer than {timeout:g} s (--load-timeout)"})
        flush_logs()
        os._exit(EXIT_STUCK)

    def _arm_native_watchdog(self) -> None:
        """A hang that holds the GIL stops this thread too. faulthandler's timer needs no GIL to end the process."""
        if self.ready:
            faulthandler.cancel_dump_traceback_later()
        else:
            timeout = self._load_timeout + 2 * self.shared.member_timeout
            faulthandler.dump_traceback_later(timeout, file=stderr_stream().fileno(), exit=True)

    def _send_to_supervisor(self) -> None:
        with self._control_lock:  # so that an older timeout is never sent after a newer one
            self._report({"ready": self.ready, "timeout": self.shared.member_timeout + self._timeout_extension})

    def _report(self, report: dict[str, object]) -> None:
        if self._control_socket is None:
            return
        with suppress(OSError):  # the supervisor reports missing heartbeats itself
            self._control_socket.send(json.dumps(report).encode() + b"\n", socket.MSG_DONTWAIT)

    def _touch_health_file(self) -> None:
        if self._health_file and self.ready:
            with suppress(OSError):  # the health check reports a stale file itself
                self._health_file.touch()
