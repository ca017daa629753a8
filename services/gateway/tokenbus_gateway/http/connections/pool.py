"""What all HTTP connections share: a number of connections, and a number of bytes for unfinished bodies.

When either runs out, a client that has kept the server waiting gives way. Refusing the newcomer instead would let
a few stalled clients lock out all others.
"""

import time
from dataclasses import dataclass
from typing import Protocol

from tokenbus_common.errors import RequestError


class Connection(Protocol):
    def abort(self) -> None:
        """Closes the connection at once."""

    def refuse(self, error: RequestError) -> None:
        """Drops what the connection has buffered, and tells its client why."""


@dataclass
class _Upload:
    start_time: float
    num_bytes: int = 0


class ConnectionPool:
    def __init__(self, *, max_connections: int, max_body_bytes: int) -> None:
        self._max_connections = max_connections
        self._max_body_bytes = max_body_bytes
        self._connections: set[Connection] = set()
        self._waiting: dict[Connection, None] = {}  # those that wait for their client, the longest wait first
        self._uploads: dict[Connection, _Upload] = {}
        self._num_body_bytes = 0

    def make_room(self) -> bool:
        """Whether one more connection may be added, after an eviction if one is needed."""
        return len(self._connections) < self._max_connections or self.evict_longest_waiting()

    def evict_longest_waiting(self) -> bool:
        """False if every connection is being served."""
        if not self._waiting:
            return False
        connection = next(iter(self._waiting))
        self.remove(connection)
        connection.abort()
        return True

    def add(self, connection: Connection) -> None:
        self._connections.add(connection)
        self.set_waiting(connection, True)

    def remove(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._waiting.pop(connection, None)
        self._release_body_bytes(connection)

    def set_waiting(self, connection: Connection, is_waiting: bool) -> None:
        """Begins a new wait for the connection's client, or ends the current one."""
        self._waiting.pop(connection, None)
        if is_waiting and connection in self._connections:
            self._waiting[connection] = None

    def set_body_bytes(self, connection: Connection, num_bytes: int) -> None:
        """Records what a connection has buffered. Past the limit, this or another connection is refused."""
        if not num_bytes:
            self._release_body_bytes(connection)
            return
        upload = self._uploads.setdefault(connection, _Upload(time.monotonic()))
        self._num_body_bytes += num_bytes - upload.num_bytes
        upload.num_bytes = num_bytes
        while self._num_body_bytes > self._max_body_bytes:
            self._refuse_costliest_upload()

    def _refuse_costliest_upload(self) -> None:
        """The cost is bytes times seconds, which spares both a small slow body and a large quick one."""
        now = time.monotonic()

        def cost(connection: Connection) -> float:
            upload = self._uploads[connection]
            return upload.num_bytes * (now - upload.start_time)

        costliest = max(self._uploads, key=cost)
        self._release_body_bytes(costliest)
        cause = f"the bodies that are being received have passed the limit of {self._max_body_bytes} bytes together"
        costliest.refuse(RequestError(cause, "overloaded"))

    def _release_body_bytes(self, connection: Connection) -> None:
        if upload := self._uploads.pop(connection, None):
            self._num_body_bytes -= upload.num_bytes
