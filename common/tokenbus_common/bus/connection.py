"""A member's end of the bus: one PUSH and one SUB socket under one member id, never reconnected.

ZeroMQ would hide a reconnection: it would deliver an old backlog and skip what was published meanwhile. So a broken
connection is thrown away, and is handled in the same way as a crash.

A host's name is looked up in a thread of its own, and the sockets get only the IP address. ZeroMQ would look it up in
its I/O thread, which carries the messages of every other bus too.
"""

import os
import secrets
import threading
from contextlib import suppress
from socket import gethostname

import zmq
from zmq.utils.monitor import recv_monitor_message

from tokenbus_common.bus.address import BusAddress, Socket, endpoint_at, is_ipv6_endpoint
from tokenbus_common.bus.host_lookup import PendingLookup
from tokenbus_common.bus.keys import present_key
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import InvalidAttemptError, Message, UnknownMessageError, decode, encode
from tokenbus_common.protocol.control import HUB, MEMBER_ID_LENGTH, PROTOCOL, Heartbeat, Hello, MemberLeft, Role

# A hub with another key hangs up just as a proxy with no hub behind it does, so a failed handshake is never final.
HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
CONNECTION_LOST = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | HANDSHAKE_FAILED
LEAVE_LINGER_MS = 200  # how long a member's last message may take to go out


class ConnectionLostError(Exception):
    """The member must drop its state and join again. A core raises this too, when it is out of sync with the hub."""


class BlamelessRejoinError(ConnectionLostError):
    """The same, for a cause that no request in flight is to be blamed for."""


class BusConnection:
    """One thread may receive, and any thread may send. An event loop should watch the descriptors of `sockets`."""

    def __init__(self, address: BusAddress, role: Role) -> None:
        self.id = f"{role[:5]}-{secrets.token_hex(5)}"  # MEMBER_ID_LENGTH characters
        self._address = address
        self._role = role
        self._send_lock = threading.Lock()
        self._monitors: list[Socket] = []

        self._push = self._new_monitored_socket(zmq.PUSH)
        self._sub = self._new_monitored_socket(zmq.SUB)
        self._sub.subscribe(self.id)

        self.sockets = [self._sub, *self._monitors]
        self._lookup: PendingLookup | None = None
        self._unsent: list[tuple[str, Message]] = []  # until the lookup has ended
        if address.has_host_name:
            self._lookup = PendingLookup(address.look_up(), f"inproc://{self.id}-lookup")
            self.sockets.append(self._lookup.ended)
        else:
            self._connect(address.inbound, address.outbound)

        self._poller = zmq.Poller()
        for socket in self.sockets:
            self._poller.register(socket, zmq.POLLIN)

    def send_hello(self) -> None:
        """Ask the hub for admission. The answer is a Welcome or an Evict."""
        self.send(HUB, Hello(protocol=PROTOCOL, role=self._role, host=gethostname(), pid=os.getpid()))

    def send(self, receiver: str, message: Message) -> None:
        """Never blocks. If the connection is lost the message is dropped, and `receive` reports the loss."""
        payload = encode(message)
        with self._send_lock, suppress(zmq.Again):
            if self._lookup:
                self._unsent.append((receiver, message))
            elif not self._push.closed:
                self._push.send((receiver + self.id).encode(), zmq.SNDMORE | zmq.DONTWAIT)
                self._push.send(payload, zmq.DONTWAIT)

    def receive(self, timeout: float) -> tuple[str, Message] | None:
        """The sender's id and the next message, or None after `timeout` seconds.

        Raises ConnectionLostError, or InvalidAttemptError, after which the connection is still usable.
        """
        if self._lookup:
            if not self._lookup.ended.poll(int(1000 * timeout)):
                return None
            self._end_lookup(self._lookup)
            timeout = 0
        events = self._poller.poll(int(1000 * timeout))
        if not events:
            return None
        socket, _ = events[0]
        if socket is not self._sub:
            if recv_monitor_message(socket)["event"] & HANDSHAKE_FAILED:
                raise ConnectionLostError("the handshake was refused; is --bus-key the scheduler's?")
            raise ConnectionLostError("there is no connection")
        header = socket.recv()
        payload = socket.recv()
        sender = header[MEMBER_ID_LENGTH:].decode()
        try:
            return sender, decode(payload)
        except InvalidAttemptError:
            raise
        except UnknownMessageError as error:
            log.warning("skipped a message of an unknown type", sender=sender, type=str(error))
            return sender, Heartbeat()  # All that it tells is that the link is alive.
        except ValueError:
            raise ConnectionLostError(f"{sender} sent an invalid message") from None

    def leave(self, reason: str) -> None:
        """Tell the hub that this member leaves on purpose, and close."""
        self.send(HUB, MemberLeft(reason=reason, graceful=True))
        self.close(linger_ms=LEAVE_LINGER_MS)

    def close(self, linger_ms: int = 0) -> None:
        with self._send_lock:
            if self._lookup:
                self._lookup.close()
            self._push.disable_monitor()
            self._sub.disable_monitor()
            self._push.close(linger_ms)
            for socket in self.sockets:
                socket.close(0)

    def _end_lookup(self, lookup: PendingLookup) -> None:
        ip = lookup.future.result()
        if ip is None:
            raise ConnectionLostError(f"the name {self._address.host} is not found")
        lookup.ended.recv()
        lookup.close()
        with self._send_lock:
            self._connect(endpoint_at(ip, self._address.inbound), endpoint_at(ip, self._address.outbound))
            self._lookup = None
        for receiver, message in self._unsent:
            self.send(receiver, message)

    def _connect(self, inbound: str, outbound: str) -> None:
        for socket, endpoint in ((self._push, inbound), (self._sub, outbound)):
            socket.ipv6 = is_ipv6_endpoint(endpoint)
            socket.connect(endpoint)

    def _new_monitored_socket(self, socket_type: int) -> Socket:
        socket = self._address.new_socket(zmq.Context.instance(), socket_type, may_block=False)
        socket.reconnect_ivl = -1  # never reconnect
        present_key(socket, self._address.key)
        self._monitors.append(socket.get_monitor_socket(CONNECTION_LOST, f"inproc://{self.id}-{id(socket)}"))
        return socket
