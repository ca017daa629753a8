"""Looking a host's name up in a thread of its own."""

import threading
from concurrent.futures import Future
from socket import AF_INET6, SOCK_STREAM, getaddrinfo
from time import monotonic

import zmq

FIRST_LOOKUP_PAUSE = 0.2  # seconds after a name was not found; the pause then doubles
MAX_LOOKUP_PAUSE = 2.0


class HostLookup:
    """Finds one host's IP address, as an endpoint writes it, or None. A name server may take many seconds to answer."""

    def __init__(self) -> None:
        self.last_found: str | None = None
        self._future: Future[str | None] | None = None
        self._retry_at = 0.0
        self._pause = FIRST_LOOKUP_PAUSE

    def start(self, host: str) -> Future[str | None]:
        """Never blocks. Gives the last lookup again while it is under way, and for a pause after it has failed."""
        if self._future is None or (self._future.done() and monotonic() >= self._retry_at):
            future: Future[str | None] = Future()
            threading.Thread(target=lambda: future.set_result(self.run(host)), daemon=True).start()
            self._future = future
        return self._future

    def run(self, host: str) -> str | None:
        """Blocks. IPv4 is preferred, since the hub may listen on that alone."""
        try:
            records = getaddrinfo(host, None, type=SOCK_STREAM)
        except (OSError, UnicodeError):
            self._retry_at = monotonic() + self._pause
            self._pause = min(2 * self._pause, MAX_LOOKUP_PAUSE)
            return None
        self._pause = FIRST_LOOKUP_PAUSE
        family, _, _, _, (ip, *details) = min(records, key=lambda record: record[0] == AF_INET6)
        if family == AF_INET6:
            scope_id = details[-1]
            self.last_found = f"[{ip}%{scope_id!s}]" if scope_id else f"[{ip}]"
        else:
            self.last_found = str(ip)
        return self.last_found


class PendingLookup:
    """Makes the socket `ended` readable when the lookup ends, which wakes an event loop. Its watcher closes it."""

    def __init__(self, future: Future[str | None], endpoint: str) -> None:
        self.future = future
        self.ended: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self.ended.bind(endpoint)
        self._sender: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self._sender.connect(endpoint)
        self._sender_lock = threading.Lock()
        future.add_done_callback(self._on_done)

    def close(self) -> None:
        with self._sender_lock:
            self._sender.close(0)

    def _on_done(self, _future: object) -> None:
        with self._sender_lock:
            if not self._sender.closed:
                self._sender.send(b"", zmq.DONTWAIT)
