"""Keeping child processes alive: a child that dies or falls silent is started again."""

import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tokenbus_cli.process.child_handle import ChildHandle
from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log

MIN_RESTART_DELAY = 0.05
MAX_RESTART_DELAY = 10.0
STABLE_SECONDS = 30.0  # a child that got ready and lived this long restarts with the shortest delay
MAX_FAILED_STARTS = 5
POLL_INTERVAL = 0.5
STOP_TIMEOUT = 5.0


@dataclass
class Child:
    """One service, across the restarts of its process."""

    spec: ServiceSpec
    handle: ChildHandle | None = None  # None while the child waits for its restart
    restart_at: float = 0.0
    restart_delay: float = MIN_RESTART_DELAY
    num_failed_starts: int = 0  # processes in a row that ended before they were ready

    @property
    def ready(self) -> bool:
        return self.handle is not None and self.handle.has_been_ready

    @property
    def replica(self) -> int:
        """A key that the ranks of one worker group share. Any other child is a replica by itself."""
        return self.spec.ranks.master_port if self.spec.role == "worker" else id(self)

    def schedule_restart(self, now: float, *, was_stable: bool) -> None:
        self.restart_delay = MIN_RESTART_DELAY if was_stable else min(2 * self.restart_delay, MAX_RESTART_DELAY)
        self.restart_at = now + self.restart_delay

    def send_signal(self, signum: int) -> None:
        if self.handle:
            self.handle.process.send_signal(signum)


class Supervisor:
    """Runs one child process for each spec."""

    def __init__(self, specs: list[ServiceSpec]) -> None:
        self._health_file: Path | None = None
        self._children: list[Child] = []
        self._selector = selectors.DefaultSelector()
        self._stopping = False
        self._has_been_ready = False
        self.add(specs)

    def add(self, specs: list[ServiceSpec]) -> None:
        """Further children for `run` to start."""
        for spec in specs:
            # The health file stands for the whole server, so the supervisor touches it and the children do not.
            self._health_file = spec.process.health_file
            process = spec.process.model_copy(update={"health_file": None})
            self._children.append(Child(spec.model_copy(update={"process": process})))

    @contextmanager
    def starting_early(self) -> Iterator[None]:
        """Starts the children ahead of `run`, and ends them if the block raises. Their reports wait for `run`."""
        try:
            for child in self._children:
                self._start(child, time.monotonic())
            yield
        except BaseException:
            self._stop_children()
            raise

    def run(self, on_ready: Callable[[], None]) -> None:
        """Returns after SIGTERM or SIGINT, once the gateway has drained. A further SIGINT cuts the drain short.

        Calls `on_ready` once, when the server can serve and no child is still on its first start. Raises FatalError if
        the server cannot start. A server that has been able to serve never gives up.
        """
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, self._on_stop_signal)
        announced = False
        try:
            while not self._stopping or any(gateway.handle for gateway in self._gateways):
                self._run_once()
                if not self._can_serve():
                    continue
                self._has_been_ready = True
                self._touch_health_file()
                if not announced and all(child.ready or child.num_failed_starts for child in self._children):
                    announced = True
                    on_ready()
        finally:
            self._stop_children()

    @property
    def _gateways(self) -> list[Child]:
        return [child for child in self._children if child.spec.role == "gateway"]

    def _on_stop_signal(self, signum: int, _frame: object) -> None:
        self._stopping = True
        for gateway in self._gateways:
            gateway.send_signal(signum)

    def _run_once(self) -> None:
        started_at = time.monotonic()
        timeout = POLL_INTERVAL
        for child in self._children:
            if child.handle is None and started_at >= child.restart_at:
                self._start(child, started_at)
            if child.handle is None:
                timeout = min(timeout, child.restart_at - started_at)

        for key, _ in self._selector.select(timeout):
            read = key.data
            read()

        now = time.monotonic()
        for child in self._children:
            handle = child.handle
            if handle is None:
                continue
            supervisor_was_stalled = now - started_at > POLL_INTERVAL + handle.heartbeat_timeout / 2
            if supervisor_was_stalled:  # no heartbeat could be read, so the child's timeout starts again
                handle.last_heard = now
            if handle.process.poll() is not None:
                self._on_exit(child, handle, now)
            elif handle.is_hung(now):
                log.warning(f"{child.spec.role} is silent; killing it", pid=handle.process.pid)
                handle.last_heard = now
                handle.process.kill()

    def _start(self, child: Child, now: float) -> None:
        try:
            child.handle = ChildHandle(child.spec, now)
        except OSError as error:  # the host is out of memory, processes or descriptors
            child.num_failed_starts += 1
            self._raise_if_hopeless(child, cause=str(error))
            child.schedule_restart(now, was_stable=False)
            log.warning(
                f"cannot start the {child.spec.role}; trying again", cause=str(error), pause=child.restart_delay
            )
            return
        for descriptor, read in child.handle.readers.items():
            self._selector.register(descriptor, selectors.EVENT_READ, read)

    def _on_exit(self, child: Child, handle: ChildHandle, now: float) -> None:
        for descriptor in handle.readers:
            self._selector.unregister(descriptor)
        handle.close()
        child.handle = None
        if self._stopping and child.spec.role == "gateway":
            return
        if handle.fatal_error and not self._has_been_ready:
            raise FatalError(handle.fatal_error)

        child.num_failed_starts = 0 if handle.has_been_ready else child.num_failed_starts + 1
        last_line = handle.last_output()[-1:]
        self._raise_if_hopeless(child, cause=" ".join([f"it ends with {handle.describe_exit()}.", *last_line]))
        child.schedule_restart(now, was_stable=handle.has_been_ready and now - handle.started_at >= STABLE_SECONDS)
        log.warning(
            f"{child.spec.role} ended with {handle.describe_exit()}; starting it again",
            pid=handle.process.pid,
            pause=child.restart_delay,
            last_output=handle.fatal_error or handle.last_output(),
        )

    def _raise_if_hopeless(self, child: Child, cause: str) -> None:
        """Only a server that has never been ready gives up, and only when no replica of the child's role can start."""
        if self._has_been_ready:
            return
        role = child.spec.role
        same_role = [other for other in self._children if other.spec.role == role]
        replicas = {other.replica for other in same_role}
        failing_replicas = {other.replica for other in same_role if other.num_failed_starts >= MAX_FAILED_STARTS}
        if failing_replicas == replicas:
            raise FatalError(f"the {role} has failed to start {MAX_FAILED_STARTS} times in a row: {cause}")

    def _can_serve(self) -> bool:
        """One ready child of each role is enough. A worker is ready only once its whole group is."""
        roles = {child.spec.role for child in self._children}
        ready_roles = {child.spec.role for child in self._children if child.ready}
        return ready_roles == roles

    def _touch_health_file(self) -> None:
        if self._health_file:
            with suppress(OSError):  # the health check reports a stale file itself
                self._health_file.touch()

    def _stop_children(self) -> None:
        """The children's logs are no longer relayed, since they would only report each other's exits."""
        for child in self._children:
            child.send_signal(signal.SIGTERM if child.ready else signal.SIGKILL)
        deadline = time.monotonic() + STOP_TIMEOUT
        processes = [child.handle.process for child in self._children if child.handle]
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()
