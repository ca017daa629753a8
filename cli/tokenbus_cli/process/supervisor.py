"""Keeping child processes alive: one that dies or falls silent is started again."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tokenbus_cli.process.service import Service
from tokenbus_common.bus.heartbeat import STARTUP_GRACE_SECONDS
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 10.0
SETTLED_SECONDS = 30.0  # a child that has lived this long starts again with the first pause
START_TRIES = 5
TURN_SECONDS = 0.5
STOP_SECONDS = 5.0
TAIL_BYTES = 2000


class Child:
    def __init__(self, service: Service) -> None:
        self.service, self.role = service, service.role
        self.process: subprocess.Popen[bytes] | None = None
        self.lifeline: socket.socket
        self.ready = False
        self.started = self.heard = self.next_start = 0.0
        self.short_lives = self.failed_starts = 0
        self.patience = STARTUP_GRACE_SECONDS
        self.fatal: str | None = None
        self.tail = self.unparsed = b""  # of its standard error, and of its lifeline

    def start(self, now: float) -> subprocess.Popen[bytes]:
        self.lifeline, theirs = socket.socketpair()
        self.lifeline.sendall(self.service.model_dump_json().encode() + b"\n")
        # A process group of its own keeps Ctrl-C for the supervisor; -P keeps the user's folder out of its imports.
        command = [sys.executable, "-P", "-m", "tokenbus_cli.process.child", self.role]
        with theirs:
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), stderr=subprocess.PIPE, process_group=0)
        self.started, self.heard, self.patience = now, now, STARTUP_GRACE_SECONDS
        self.fatal, self.tail, self.unparsed = None, b"", b""
        return self.process

    def signal(self, number: int) -> None:
        if self.process:
            self.process.send_signal(number)


class Supervisor:
    def __init__(self, services: list[Service]) -> None:
        self._health_file = services[0].process.health_file  # stands for all of them, so it is touched from here
        process = services[0].process.model_copy(update={"health_file": None})
        self._children = [Child(service.model_copy(update={"process": process})) for service in services]
        self._selector = selectors.DefaultSelector()
        self._signals = 0
        self._was_ready = False

    def run(self, on_ready: Callable[[], None]) -> None:
        """Returns after SIGTERM or SIGINT, once the gateway has drained. A further SIGINT cuts the drain short."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        try:
            while not self._signals or any(child.role == "gateway" and child.process for child in self._children):
                self._turn()
                if all(child.ready for child in self._children):
                    if self._health_file:
                        with suppress(OSError):  # whoever misses it reports that
                            self._health_file.touch()
                    if not self._was_ready:
                        self._was_ready = True
                        on_ready()
        finally:
            self._stop()

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signals += 1
        for child in self._children:
            if child.role == "gateway":
                child.signal(number)

    def _turn(self) -> None:
        before = time.monotonic()
        for child in self._children:
            if child.process is None and before >= child.next_start:
                self._start(child, before)
        pause = min([TURN_SECONDS, *(child.next_start - before for child in self._children if child.process is None)])
        for key, _ in self._selector.select(pause):
            key.data()
        now = time.monotonic()
        for child in self._children:
            if now - before > TURN_SECONDS + child.patience / 2:  # the silence was ours
                child.heard = now
            if child.process and child.process.poll() is not None:
                self._bury(child, child.process, now)
            elif child.process and now - child.heard > child.patience:
                log.warning(f"{child.role} is silent; killing it", pid=child.process.pid)
                child.heard = now
                child.signal(signal.SIGKILL)

    def _start(self, child: Child, now: float) -> None:
        process = child.start(now)
        assert process.stderr
        for source, take in ((process.stderr.fileno(), self._relay), (child.lifeline.fileno(), self._hear)):
            os.set_blocking(source, False)
            self._selector.register(source, selectors.EVENT_READ, partial(self._read, source, partial(take, child)))

    def _read(self, source: int, take: Callable[[bytes], None]) -> None:
        with suppress(BlockingIOError, ConnectionResetError):
            while data := os.read(source, 65536):
                take(data)

    def _relay(self, child: Child, data: bytes) -> None:
        child.tail = (child.tail + data)[-TAIL_BYTES:]
        with suppress(OSError):  # a closed terminal is no reason to stop serving
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()

    def _hear(self, child: Child, data: bytes) -> None:
        child.heard = time.monotonic()
        *lines, child.unparsed = (child.unparsed + data).split(b"\n")
        for word in map(json.loads, lines):
            child.fatal = word.get("fatal", child.fatal)
            if word.get("ready"):
                child.ready, child.failed_starts, child.patience = True, 0, word["timeout"]

    def _bury(self, child: Child, process: subprocess.Popen[bytes], now: float) -> None:
        assert process.stderr
        for source in (process.stderr, child.lifeline):
            self._selector.unregister(source).data()
            source.close()
        child.process = None
        if self._signals and child.role == "gateway":
            return
        code = process.returncode
        ending = f"signal {signal.Signals(-code).name}" if -code in signal.valid_signals() else f"exit status {code}"
        fatal, last_output = child.fatal, child.tail.decode(errors="replace").strip().splitlines()[-3:]
        child.failed_starts += not child.ready
        if fatal and not self._was_ready:
            raise FatalError(fatal)
        if child.failed_starts >= START_TRIES:
            cause = fatal or " ".join([f"it ends with {ending}.", *last_output[-1:]])
            raise FatalError(f"the {child.role} has failed to start {START_TRIES} times in a row: {cause}")
        child.short_lives = child.short_lives + 1 if now - child.started < SETTLED_SECONDS else 0
        pause = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(child.short_lives, 10))
        child.ready, child.next_start = False, now + pause
        log.warning(
            f"{child.role} ended with {ending}; starting it again",
            pid=process.pid,
            pause=pause,
            last_output=fatal or last_output,
        )

    def _stop(self) -> None:
        """What the children say of each other's going is not relayed."""
        for child in self._children:
            child.signal(signal.SIGTERM if child.ready else signal.SIGKILL)
        deadline = time.monotonic() + STOP_SECONDS
        for process in [child.process for child in self._children if child.process]:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()
