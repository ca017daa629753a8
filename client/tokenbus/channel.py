"""One connection to one gateway.

A channel never reconnects, because that would hide the loss of the requests that were open on it.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgpack
import zmq
from zmq.utils.monitor import recv_monitor_message

from tokenbus.addresses import resolve_if_ipv6_only

PROTOCOL_VERSION = 1
PING_SECONDS = 1.0  # A ping also renews the lease.
FIRST_REPLY_TIMEOUT_SECONDS = 2.0
SILENCE_TIMEOUT_SECONDS = 6.0


class ChannelLostError(Exception):
    """No further reply will come. The message is a clause whose subject is the gateway."""


@dataclass(frozen=True, repr=False)
class Keys:
    server: bytes | None  # the gateway's public CURVE key
    api: str | None


class Channel:
    """The owner polls `sockets`, and calls `receive` after every poll, even one that timed out."""

    def __init__(self, context: "zmq.Context[Any]", address: str, keys: Keys, now: float) -> None:
        lookup_start = time.monotonic()
        address = resolve_if_ipv6_only(address)
        now += time.monotonic() - lookup_start
        self._socket = _create_dealer(context, keys)
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        self._monitor = self._socket.get_monitor_socket(events, f"inproc://monitor-{id(self)}-{now}")
        self.sockets = [self._socket, self._monitor]
        self._has_replied = False
        self._reply_deadline = now + FIRST_REPLY_TIMEOUT_SECONDS
        self._next_ping_time = now + PING_SECONDS
        self._socket.ipv6 = "[" in address
        self._socket.connect(address)
        self.send({"type": "hello", "version": PROTOCOL_VERSION, "api_key": keys.api})

    def send(self, command: dict[str, Any]) -> None:
        with suppress(zmq.Again):  # The connection is gone, as `receive` will report.
            self._socket.send(msgpack.packb(command), zmq.DONTWAIT)

    def receive(self, ready: dict[Any, int], now: float) -> Iterator[dict[str, Any]]:
        """Yield the replies of one frame, given a poll's result. Raises ChannelLostError after the last reply."""
        if self._socket in ready:
            self._has_replied = True
            self._reply_deadline = now + SILENCE_TIMEOUT_SECONDS
            yield from msgpack.unpackb(self._socket.recv())
        elif self._monitor in ready:
            raise ChannelLostError(self._read_disconnect_cause())
        elif now > self._reply_deadline:
            raise ChannelLostError("it does not answer")
        if now >= self._next_ping_time:
            self._next_ping_time = now + PING_SECONDS
            self.send({"type": "ping"})

    def close(self, linger_ms: int = 0) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=linger_ms if self._has_replied else 0)

    def _read_disconnect_cause(self) -> str:
        event = recv_monitor_message(self._monitor)["event"]
        if self._has_replied:
            return "the connection broke"
        if event == zmq.EVENT_CLOSED:
            return "nothing listens there"
        return "it closed the connection at once; check the port and the server_key"


def _create_dealer(context: "zmq.Context[Any]", keys: Keys) -> "zmq.Socket[bytes]":
    dealer: zmq.Socket[bytes] = context.socket(zmq.DEALER)
    dealer.linger = 0
    dealer.reconnect_ivl = -1  # never
    dealer.sndhwm = 0  # no limit
    dealer.rcvhwm = 0
    if keys.server:
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.curve_serverkey = keys.server
    return dealer
