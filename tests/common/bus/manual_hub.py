"""A real hub on real sockets, which the test drives by hand and whose clock the test moves."""

from tests.servers import until
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection
from tokenbus_common.bus.hub import Hub
from tokenbus_common.protocol.control import HUB, PROTOCOL, Heartbeat, Hello, Ready

MEMBER_TIMEOUT = 4


class ManualHub:
    def __init__(self, bus_settings):
        self.address = BusAddress.parse(bus_settings)
        self.hub = Hub(self.address, MEMBER_TIMEOUT)
        self.now = 100.0
        self.inbox = []  # what the scheduler would have received
        self.connections = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self.connections:
            connection.close()
        self.hub.close()

    def run_once(self):
        has_subscriptions = self.hub.wait(0.01, self.now)
        self.inbox += self.hub.receive(self.now, has_subscriptions)
        return self.inbox

    def advance(self, seconds):
        """Move the clock a second at a time, so that the hub does not take itself for stalled."""
        for _ in range(seconds):
            self.now += 1
            self.run_once()

    def next_for_scheduler(self):
        return until(self.run_once).pop(0)

    def next_for_member(self, connection):
        """The next sender and message, heartbeats aside."""

        def receive():
            self.run_once()
            return connection.receive(0)

        while True:
            sender, message = until(receive)
            if not isinstance(message, Heartbeat):
                return sender, message

    def connect(self, protocol=PROTOCOL, address=None):
        connection = BusConnection(address or self.address, "worker")
        self.connections.append(connection)
        connection.send(HUB, Hello(protocol=protocol, role="worker", host="", pid=0))
        return connection

    def add_ready_member(self):
        connection = self.connect()
        sender, _ = self.next_for_scheduler()
        assert sender == connection.id
        connection.send(HUB, Ready())
        assert self.next_for_scheduler() == (connection.id, Ready())
        return connection
