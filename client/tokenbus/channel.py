"""One connection to one gateway. It is never reconnected: that would hide the loss of the requests on it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgpack
import zmq
from zmq.utils.monitor import recv_monitor_message

VERSION = 1
PING_SECONDS = 1.0  # renews the lease, too
GREETING_SECONDS = 2.0
SILENCE_SECONDS = 6.0


class ChannelLostError(Exception):
    pass


@dataclass(frozen=True, repr=False)
class Keys:
    server: bytes | None
    api: str | None


class Channel:
    def __init__(self, context: "zmq.Context[Any]", address: str, keys: Keys, now: float) -> None:
        self._socket = socket = context.socket(zmq.DEALER)
        socket.linger, socket.reconnect_ivl, socket.ipv6 = 0, -1, "[" in address
        socket.sndhwm = socket.rcvhwm = 0
        if keys.server:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = keys.server
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self._monitor = socket.get_monitor_socket(events, f"inproc://monitor-{id(self)}-{now}")
        self.sockets = [socket, self._monitor]
        self._deadline, self._next_ping, self._greeted = now + GREETING_SECONDS, now + PING_SECONDS, False
        socket.connect(address)
        self.send({"type": "hello", "version": VERSION, "api_key": keys.api})

    def send(self, message: dict[str, Any]) -> None:
        with suppress(zmq.Again):  # the connection is gone, as `receive` will report
            self._socket.send(msgpack.packb(message), zmq.DONTWAIT)

    def receive(self, ready: dict[Any, int], now: float) -> Iterator[dict[str, Any]]:
        """The replies that have come. Raises ChannelLostError after the last that ever will."""
        if self._socket in ready:
            self._deadline, self._greeted = now + SILENCE_SECONDS, True
            yield from msgpack.unpackb(self._socket.recv())
        elif self._monitor in ready:
            closed = "it closed the connection at once; check the port and the server_key"
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_CLOSED:
                closed = "nothing listens there"
            raise ChannelLostError("the connection broke" if self._greeted else closed)
        elif now > self._deadline:
            raise ChannelLostError("it does not answer")
        if now >= self._next_ping:
            self._next_ping = now + PING_SECONDS
            self.send({"type": "ping"})

    def close(self, linger_ms: int = 0) -> None:
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger_ms if self._greeted else 0)
