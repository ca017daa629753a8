"""The scheduler's end of the bus: it admits members, notices their loss, and forwards their messages.

A message is two frames: a header, which is the receiver's id followed by the sender's, and a msgpack payload.
"""

import fcntl
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import zmq

from tokenbus_common.bus.address import BusAddress, Socket
from tokenbus_common.bus.heartbeat import BUSY_GRACE_SECONDS, HEARTBEATS_PER_TIMEOUT, STARTUP_GRACE_SECONDS
from tokenbus_common.bus.keys import KeyCheck
from tokenbus_common.bus.pings import Pinger, connection_of
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import InvalidAttemptError, Message, UnknownMessageError, decode, encode
from tokenbus_common.protocol.control import (
    HUB,
    MEMBER_ID_LENGTH,
    PROTOCOL,
    ROLES_ONE_VERSION_AHEAD,
    Evict,
    ExtendTimeout,
    Heartbeat,
    Hello,
    MemberLeft,
    Ready,
)

MAX_MESSAGES_PER_TICK = 512
HEADER_BYTES = 2 * MEMBER_ID_LENGTH
CHECKS_PER_HEARTBEAT = 2
SUBSCRIBE = b"\x01"  # the first byte of what an XPUB receives; 0 is an unsubscription

Inbox = Iterator[tuple[str, Message]]  # messages for the scheduler, each with its sender's id


@dataclass
class _Peer:
    last_heard: float
    hello: Hello | None = None
    subscribed: bool = False
    connection: int | None = None  # the one that brought the Hello, for as long as it answers pings
    loading: bool = True  # loading a library or a model can block even the heartbeat thread
    timeout_extension: float = 0.0

    @property
    def admitted(self) -> bool:
        """PUB drops what is sent before a subscription arrives, so a Hello alone does not admit a member."""
        return self.subscribed and self.hello is not None

    @property
    def grace(self) -> float:
        """The seconds that this peer may be silent beyond the member timeout."""
        if self.connection is None:
            return 0
        if self.admitted and self.loading:
            return STARTUP_GRACE_SECONDS
        return BUSY_GRACE_SECONDS + self.timeout_extension


class Hub:
    def __init__(self, address: BusAddress, member_timeout: float) -> None:
        self._member_timeout = member_timeout
        self._check_interval = member_timeout / HEARTBEATS_PER_TIMEOUT / CHECKS_PER_HEARTBEAT
        self._last_check = 0.0
        self._num_checks = 0
        self._peers: dict[str, _Peer] = {}
        self._last_decoded: tuple[Message | None, bytes] = (None, b"")

        self._context = zmq.Context()
        self._pull = address.new_socket(self._context, zmq.PULL)
        self._xpub = address.new_socket(self._context, zmq.XPUB)
        self._pinger = Pinger(self._pull, member_timeout)
        self._key_check = KeyCheck(self._context, address.key, [self._xpub, self._pull])
        self._bind(address)
        self._poller = zmq.Poller()
        self._poller.register(self._xpub, zmq.POLLIN)
        self._poller.register(self._pull, zmq.POLLIN)

    def close(self) -> None:
        self._pinger.close()
        self._key_check.close()
        self._context.destroy(0)

    def wait(self, timeout: float, now: float) -> bool:
        """Sleep until there is something to receive. Returns whether a member has subscribed or unsubscribed."""
        until_next_check = max(0, self._last_check + self._check_interval - now)
        timeout = min(timeout, self._check_interval, until_next_check)
        events = self._poller.poll(math.ceil(1000 * timeout))
        return any(socket is self._xpub for socket, _ in events)

    def send(self, receiver: str, message: Message, payload: bytes | None = None) -> None:
        """A message for a member that has left is dropped. An Evict removes its receiver from the bus.

        `payload` is the encoded message, if the caller has it.
        """
        if receiver not in self._peers:
            return
        self._xpub.send((receiver + HUB).encode(), zmq.SNDMORE)
        self._xpub.send(payload or encode(message))
        if isinstance(message, Evict):
            del self._peers[receiver]

    def receive(self, now: float, has_subscriptions: bool) -> Inbox:
        """Forward the messages between members, and yield those for the scheduler.

        A member's messages begin with its Hello. They end with a MemberLeft, unless the scheduler evicts the member.
        """
        for _ in range(MAX_MESSAGES_PER_TICK):
            try:
                header = self._pull.recv(zmq.DONTWAIT, copy=False)
            except zmq.Again:
                break
            frames = self._pull.recv_multipart() if header.more else []
            if len(frames) == 1 and len(header) == HEADER_BYTES:
                yield from self._route(header, frames[0], now)
        while has_subscriptions and self._xpub.poll(0):
            yield from self._on_subscription(self._xpub.recv(), now)
        if now - self._last_check >= self._check_interval:
            yield from self._check_peers(now)

    def payload_of(self, message: Message) -> bytes:
        """The encoded message. That costs nothing for the one that has just arrived."""
        last_message, payload = self._last_decoded
        return payload if message is last_message else encode(message)

    def _bind(self, address: BusAddress) -> None:
        try:
            if address.ipc_folder:
                _lock_folder(address.ipc_folder)
            _bind_socket(self._xpub, address.outbound)
            _bind_socket(self._pull, address.inbound)
        except (OSError, zmq.ZMQError) as error:
            self.close()
            cause = "another scheduler holds it" if isinstance(error, BlockingIOError) else error
            raise FatalError(f"cannot open the bus at {address.name}: {cause}") from None

    def _route(self, header_frame: zmq.Frame, payload: bytes, now: float) -> Inbox:
        header = header_frame.bytes
        ids = header.decode("latin-1")
        receiver = ids[:MEMBER_ID_LENGTH]
        sender = ids[MEMBER_ID_LENGTH:]
        peer = self._peers.get(sender)
        if peer:
            peer.last_heard = now
        if receiver != HUB:
            if peer and peer.admitted and receiver in self._peers:
                self._xpub.send(header, zmq.SNDMORE)
                self._xpub.send(payload)
            return

        try:
            message = decode(payload)
        except InvalidAttemptError as error:
            if peer and peer.admitted:
                log.warning("a request is invalid on the bus", request=error.route.request_id)
                self.send(error.route.gateway, error.to_failed())
            return
        except UnknownMessageError as error:
            log.warning("skipped a message of an unknown type", sender=sender, type=str(error))
            return
        except ValueError:
            yield from self._evict(sender, "it sent an invalid message")
            return
        self._last_decoded = (message, payload)
        if isinstance(message, Hello):
            self._forget_closed_connections()  # this connection may have the descriptor of one of them
            peer = self._peers.setdefault(sender, _Peer(now))
            peer.hello = message
            peer.connection = connection_of(header_frame)
            yield from self._try_admit(sender)
        elif peer and isinstance(message, ExtendTimeout):
            peer.timeout_extension = message.seconds
        elif peer and peer.admitted and not isinstance(message, Heartbeat):
            if isinstance(message, Ready):
                peer.loading = False
            elif isinstance(message, MemberLeft):
                del self._peers[sender]
            yield sender, message

    def _on_subscription(self, frame: bytes, now: float) -> Inbox:
        member_id = frame[1:].decode("latin-1")
        if frame.startswith(SUBSCRIBE):
            self._peers.setdefault(member_id, _Peer(now)).subscribed = True
            yield from self._try_admit(member_id)
        else:
            yield from self._evict(member_id, "its connection closed")

    def _try_admit(self, member_id: str) -> Inbox:
        peer = self._peers[member_id]
        if peer.hello is None or not peer.subscribed:
            return
        may_be_ahead = peer.hello.role in ROLES_ONE_VERSION_AHEAD
        if peer.hello.protocol == PROTOCOL or (may_be_ahead and peer.hello.protocol == PROTOCOL + 1):
            yield member_id, peer.hello
        else:
            reason = f"this process speaks bus protocol {peer.hello.protocol} and the scheduler {PROTOCOL}"
            self.send(member_id, Evict(reason=reason, final=True))

    def _evict(self, member_id: str, reason: str) -> Inbox:
        peer = self._peers.get(member_id)
        self.send(member_id, Evict(reason=reason))
        if peer and peer.admitted:
            yield member_id, MemberLeft(reason=reason)

    def _forget_closed_connections(self) -> None:
        closed = self._pinger.take_closed_connections()
        for peer in self._peers.values():
            if peer.connection in closed:
                peer.connection = None

    def _check_peers(self, now: float) -> Inbox:
        """Evict the silent peers, and send the hub's own heartbeat to the others."""
        hub_was_stalled = now - self._last_check > self._member_timeout / 2
        heartbeat_is_due = self._num_checks % CHECKS_PER_HEARTBEAT == 0
        self._last_check = now
        self._num_checks += 1
        self._forget_closed_connections()
        for member_id in list(self._peers):
            peer = self._peers.get(member_id)
            if peer is None:  # the scheduler evicted this rank together with another of its group
                continue
            if hub_was_stalled:  # the hub could not receive heartbeats, so the member's timeout starts again
                peer.last_heard = now
            silence = now - peer.last_heard
            if silence > self._member_timeout + peer.grace:
                symptom = "silent to pings" if peer.connection is None else "silent"
                yield from self._evict(member_id, f"it was {symptom} for {silence:.1f} s")
            elif peer.admitted and heartbeat_is_due:
                self.send(member_id, Heartbeat())


def _lock_folder(folder: Path) -> None:
    """Lock an ipc folder until this process ends. Binding alone would silently take over a running hub's sockets."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)


def _bind_socket(socket: Socket, endpoint: str) -> None:
    socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))  # ZeroMQ does not bind to host names
