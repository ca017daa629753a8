"""A supervisor's place on a bus, from which it sees the members of all hosts, and tells the gateways what it knows."""

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection, ConnectionLostError
from tokenbus_common.bus.heartbeat import BUSY_GRACE_SECONDS
from tokenbus_common.protocol.control import HUB, ClusterStatus, Evict, Notice, Welcome

NOTICE_SECONDS = 0.4


class BusWatch:
    """`welcome` and `status` are None while no scheduler with the settings of `digest` is on the bus."""

    def __init__(self, address: BusAddress, digest: str) -> None:
        self.welcome: Welcome | None = None
        self.status: ClusterStatus | None = None
        self._address = address
        self._digest = digest
        self._connection: BusConnection | None = None
        self._last_heard = 0.0
        self._next_send = 0.0

    def poll(self, notice: Notice, now: float) -> None:
        """Never blocks."""
        try:
            self._receive(now)
        except ConnectionLostError:
            self.close()
        if now < self._next_send:
            return
        self._next_send = now + NOTICE_SECONDS
        if self._connection is None:
            self._connection = BusConnection(self._address, "operator")
            self._connection.send_hello()
            self._last_heard = now
        elif self.welcome:
            self._connection.send(HUB, notice)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
        self.welcome = None
        self.status = None

    def _receive(self, now: float) -> None:
        while self._connection and (received := self._connection.receive(0)):
            self._last_heard = now
            match received[1]:
                case Evict():
                    raise ConnectionLostError
                case Welcome() as welcome:
                    if welcome.generation not in ("", self._digest):  # Other settings have this address for now.
                        raise ConnectionLostError
                    self.welcome = welcome
                case ClusterStatus() as status:
                    self.status = status
        if now - self._last_heard > BUSY_GRACE_SECONDS:
            raise ConnectionLostError
