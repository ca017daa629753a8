"""The background thread that owns a client's sockets, and the queue by which other threads reach it."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import zmq

from tokenbus.channel import Keys
from tokenbus.errors import TokenbusError
from tokenbus.router import TICK_SECONDS, Call, Router

IDLE_POLL_SECONDS = 1.0  # With no call open, the thread wakes only to ping.


class Dispatcher:
    """Every public method is safe to call from any thread."""

    def __init__(self, addresses: list[str], keys: Keys, reconnect_timeout: float) -> None:
        # A SimpleQueue and an RLock are reentrant, which matters because finalizers cancel calls and close clients.
        self._actions: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._is_closed = False
        # True in the child of a fork, where the thread does not exist and the sockets belong to the parent.
        self.is_inherited = False

        self._wakeup_writer, self._wakeup_reader = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(self._wakeup_reader, zmq.POLLIN)
        self._router = Router(addresses, keys, reconnect_timeout, self._poller)
        self._thread = threading.Thread(target=self._run, name="tokenbus", daemon=True)
        self._thread.start()

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._is_closed:
                raise TokenbusError("the client is closed")
            self._actions.put(lambda: self._router.add(call))
        self._wake()

    def cancel(self, call: Call) -> None:
        if self.is_inherited:
            return
        self._actions.put(lambda: self._router.cancel(call))
        self._wake()

    def close(self) -> None:
        """Fail the open calls, and wait for the thread to end."""
        if self.is_inherited:
            return
        with self._lock:
            self._is_closed = True
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wake(self) -> None:
        with suppress(OSError):  # Wake-ups are pending already, or the thread has ended.
            self._wakeup_writer.send(b".")

    def _run(self) -> None:
        cause = "the client was closed"
        try:
            while not self._is_closed:
                self._poll_once()
        except Exception as error:  # No caller may be left waiting.
            cause = f"the client failed: {error!r}"
        with self._lock:
            self._is_closed = True
        self._run_actions()
        self._router.close(cause)
        self._wakeup_writer.close()
        self._wakeup_reader.close()

    def _poll_once(self) -> None:
        timeout_seconds = TICK_SECONDS if self._router.calls else IDLE_POLL_SECONDS
        ready = dict(self._poller.poll(int(1000 * timeout_seconds)))
        now = time.monotonic()
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
            self._run_actions()
        self._router.step(ready, now)

    def _run_actions(self) -> None:
        while not self._actions.empty():
            action = self._actions.get()
            action()
