"""A member's end of the bus: one PUSH and one SUB under one id, never reconnected.

ZeroMQ would hide a reconnection, delivering an old backlog and skipping what was published meanwhile. So a link
that breaks is thrown away, and a broken link is the same case as a crash.
"""

import secrets
import threading
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.protocol.codec import Message, decode, encode
from tokenbus_common.protocol.control import HUB, Role

# A hub with another key hangs up just as a proxy with no hub behind it does, so none of these is final.
REFUSED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class ConnectionLostError(Exception):
    """The member must drop its state and join again. A core raises it too, when it can no longer keep in step."""


class BusConnection:
    def __init__(self, address: BusAddress, role: Role) -> None:
        self.id = f"{role[:5]}-{secrets.token_hex(5)}"
        self._lock = threading.Lock()  # the heartbeat's thread sends too
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._push, self._sub = address.socket(context, zmq.PUSH), address.socket(context, zmq.SUB)
        self._sub.subscribe(self.id)
        self._monitors = []
        for socket, endpoint in ((self._push, address.inbound), (self._sub, address.outbound)):
            socket.reconnect_ivl = -1
            if address.key:
                socket.curve_publickey, socket.curve_secretkey = address.key
                socket.curve_serverkey = address.key[0]
            events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | REFUSED
            self._monitors.append(socket.get_monitor_socket(events, f"inproc://{self.id}-{id(socket)}"))
            socket.connect(endpoint)  # looks the name up anew
        self.sockets = [self._sub, *self._monitors]
        self._poller = zmq.Poller()
        for socket in self.sockets:
            self._poller.register(socket, zmq.POLLIN)

    def send(self, receiver: str, message: Message) -> None:
        packed = encode(message)
        with self._lock, suppress(zmq.Again):  # the connection is gone, as `receive` will report
            if not self._push.closed:
                self._push.send((receiver + self.id).encode(), zmq.SNDMORE | zmq.DONTWAIT)
                self._push.send(packed, zmq.DONTWAIT)

    def receive(self, seconds: float) -> tuple[str, Message] | None:
        """The next message and its sender, or None if none comes in time."""
        ready = self._poller.poll(int(1000 * seconds))
        if not ready:
            return None
        socket = ready[0][0]
        if socket is not self._sub:
            if recv_monitor_message(socket)["event"] & REFUSED:
                raise ConnectionLostError("the handshake was refused; is --bus-key the scheduler's?")
            raise ConnectionLostError("there is no connection")
        sender, packed = socket.recv()[len(HUB) :].decode(), socket.recv()
        try:
            return sender, decode(packed)
        except ValueError:
            raise ConnectionLostError(f"{sender} sent an invalid message") from None

    def close(self, linger_ms: int = 0) -> None:
        with self._lock:
            for socket in (self._push, self._sub):
                socket.disable_monitor()
            self._push.close(linger_ms)
            for socket in self.sockets:
                socket.close(0)
