"""Keeping child processes alive: a child that dies or falls silent is started again."""

import selectors
import signal
import socket
import subprocess
import time
from contextlib import suppress

from tokenbus_cli.process.child_group import Child, ChildGroup, Failure
from tokenbus_cli.process.child_handle import READ_BYTES, ChildHandle
from tokenbus_cli.process.service import ServiceSpec
from tokenbus_common.logs import log

STABLE_SECONDS = 30.0  # a child that got ready and lived this long restarts with the shortest delay
POLL_INTERVAL = 0.5
STOP_TIMEOUT = 5.0


class Supervisor:
    """Call `run_once` in a loop, and `stop` at the end."""

    def __init__(self) -> None:
        self._groups: list[ChildGroup] = []
        self._selector = selectors.DefaultSelector()
        self._wake_sender, wake_receiver = socket.socketpair()
        self._wake_sender.setblocking(False)
        self._selector.register(wake_receiver, selectors.EVENT_READ, lambda: wake_receiver.recv(READ_BYTES))

    def add(self, specs: list[ServiceSpec]) -> ChildGroup:
        """A child for each spec, which the next `run_once` starts."""
        group = ChildGroup(specs)
        self._groups.append(group)
        return group

    def dismiss(self, group: ChildGroup) -> None:
        """End the group's children, without waiting for them."""
        if group.kill_at is None:
            group.is_ending = True
            group.kill_at = time.monotonic() + STOP_TIMEOUT + group.drain_seconds
            for child in group.children:
                child.send_signal(signal.SIGTERM if child.ready else signal.SIGKILL)

    def wake(self) -> None:
        """Make `run_once` return. Any thread or signal handler may call this."""
        with suppress(OSError):
            self._wake_sender.send(b"\0")

    def run_once(self) -> None:
        """Start the children that are due, wait a moment for their reports, and look after those that have ended."""
        self._groups = [group for group in self._groups if not group.has_ended]
        children = [(group, child) for group in self._groups for child in group.children]
        started_at = time.monotonic()
        timeout = POLL_INTERVAL
        for group, child in children:
            if child.handle is None and not group.is_ending and started_at >= child.restart_at:
                self._start(group, child, started_at)
            if child.handle:
                child.handle.flush()
            elif not group.is_ending:
                timeout = min(timeout, child.restart_at - started_at)

        for key, _ in self._selector.select(timeout):
            read = key.data
            read()

        now = time.monotonic()
        for group, child in children:
            group.has_been_ready |= child.ready
            handle = child.handle
            if handle is None:
                continue
            supervisor_was_stalled = now - started_at > POLL_INTERVAL + handle.heartbeat_timeout / 2
            if supervisor_was_stalled:  # no heartbeat could be read, so the child's timeout starts again
                handle.last_heard = now
            if handle.process.poll() is not None:
                self._on_exit(group, child, handle, now)
            elif group.kill_at is not None and now >= group.kill_at:
                handle.process.kill()
            elif handle.is_hung(now):
                log.warning(f"{child.spec.role} is silent; killing it", pid=handle.process.pid)
                handle.last_heard = now
                handle.process.kill()

    def stop(self) -> None:
        """End all children. Their logs are no longer relayed, since they would only report each other's exits."""
        for group in self._groups:
            self.dismiss(group)
        deadline = time.monotonic() + STOP_TIMEOUT + max((group.drain_seconds for group in self._groups), default=0)
        processes = [child.handle.process for group in self._groups for child in group.children if child.handle]
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            process.kill()
            process.wait()

    def _start(self, group: ChildGroup, child: Child, now: float) -> None:
        try:
            child.handle = ChildHandle(child.spec, now)
        except OSError as error:  # the host is out of memory, processes or descriptors
            group.count_failed_start(child, cause=str(error))
            child.schedule_restart(now, was_stable=False)
            log.warning(
                f"cannot start the {child.spec.role}; trying again", cause=str(error), pause=child.restart_delay
            )
            return
        for descriptor, read in child.handle.readers.items():
            self._selector.register(descriptor, selectors.EVENT_READ, read)

    def _on_exit(self, group: ChildGroup, child: Child, handle: ChildHandle, now: float) -> None:
        for descriptor in handle.readers:
            self._selector.unregister(descriptor)
        handle.close()
        child.handle = None
        if group.is_ending:
            return
        child.schedule_restart(now, was_stable=handle.has_been_ready and now - handle.started_at >= STABLE_SECONDS)
        is_first_failure = handle.fatal_error and not group.failure and not group.has_been_ready
        if handle.fatal_error:
            group.failure = Failure(handle.fatal_error, handle.lacks_room)
        if handle.has_been_ready:
            child.num_failed_starts = 0
        else:
            last_line = handle.last_output()[-1:]
            group.count_failed_start(child, cause=" ".join([f"it ends with {handle.describe_exit()}.", *last_line]))
        if not is_first_failure:  # The group's owner reports that one.
            log.warning(
                f"{child.spec.role} ended with {handle.describe_exit()}; starting it again",
                pid=handle.process.pid,
                pause=child.restart_delay,
                last_output=handle.fatal_error or handle.last_output(),
            )
