"""The scheduler's end of the bus: it admits members, notices their loss, and passes their messages on.

A message is two frames: the receiver's id followed by the sender's, and the msgpack.
"""

import fcntl
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import zmq
from zmq.auth.thread import ThreadAuthenticator

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.heartbeat import BEATS_PER_TIMEOUT, STARTUP_GRACE_SECONDS
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import Message, decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Evict, ExtendTimeout, Heartbeat, Hello, MemberLeft, Ready

ZAP_DOMAIN = "bus"
BURST = 512  # messages between two turns of the scheduler


@dataclass
class _Peer:
    heard: float
    hello: Hello | None = None
    subscribed: bool = False
    loading: bool = True  # loading a library or a model can hold even the heartbeat's thread up
    excused: float = 0.0

    @property
    def admitted(self) -> bool:
        return self.subscribed and self.hello is not None


class _KeyHolders:
    """CURVE alone admits anyone who knows the hub's public key; this asks for proof of the secret one."""

    def __init__(self, public: bytes) -> None:
        self._public = public

    def callback(self, _domain: str, key: bytes) -> bool:
        return key == self._public


class Hub:
    def __init__(self, address: BusAddress, timeout: float) -> None:
        self._timeout = timeout
        self.interval = timeout / BEATS_PER_TIMEOUT / 2  # it beats at every other check
        self._peers: dict[str, _Peer] = {}
        self._last_check, self._beats = 0.0, False
        self._context = zmq.Context()
        self._pull, self._xpub = address.socket(self._context, zmq.PULL), address.socket(self._context, zmq.XPUB)
        self._authenticator = ThreadAuthenticator(self._context)
        if address.key:
            self._authenticator.start()
            self._authenticator.configure_curve_callback(ZAP_DOMAIN, _KeyHolders(address.key[0]))
        self._poller = zmq.Poller()
        try:
            if address.folder:  # binding would silently take the sockets of a running hub over
                address.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(os.open(address.folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
            for socket, endpoint in ((self._xpub, address.outbound), (self._pull, address.inbound)):
                if address.key:
                    socket.curve_secretkey, socket.curve_server = address.key[1], True
                    socket.zap_domain = ZAP_DOMAIN.encode()
                socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))  # ZeroMQ binds to no names
                self._poller.register(socket, zmq.POLLIN)
        except (OSError, zmq.ZMQError) as error:
            self.close()
            cause = "another scheduler holds it" if isinstance(error, BlockingIOError) else error
            raise FatalError(f"cannot open the bus at {address.name}: {cause}") from None

    def close(self) -> None:
        if self._authenticator.is_alive():
            self._authenticator.stop()
        self._context.destroy(0)

    def wait(self, seconds: float, now: float) -> bool:
        """Sleep until there is something to receive. Says whether a member has subscribed or unsubscribed."""
        seconds = min(seconds, self.interval, max(0, self._last_check + self.interval - now))
        return any(socket is self._xpub for socket, _ in self._poller.poll(math.ceil(1000 * seconds)))

    def send(self, receiver: str, message: Message) -> None:
        if receiver in self._peers:
            self._xpub.send((receiver + HUB).encode(), zmq.SNDMORE)
            self._xpub.send(encode(message))
            if isinstance(message, Evict):
                del self._peers[receiver]

    def receive(self, now: float, subscriptions: bool) -> Iterator[tuple[str, Message]]:
        """What is for the scheduler. A member's messages begin with its Hello and, unless dismissed, end with Gone."""
        for _ in range(BURST):
            try:
                head = self._pull.recv(zmq.DONTWAIT, copy=False)
            except zmq.Again:
                break
            frames = self._pull.recv_multipart() if head.more else []
            if len(frames) == 1 and len(head) == 2 * len(HUB):
                yield from self._route(head.bytes, frames[0], now)
        while subscriptions and self._xpub.poll(0):
            yield from self._subscription(self._xpub.recv(), now)
        if now - self._last_check >= self.interval:
            yield from self._check(now)

    def _route(self, head: bytes, packed: bytes, now: float) -> Iterator[tuple[str, Message]]:
        ids = head.decode("latin-1")
        receiver, sender = ids[: len(HUB)], ids[len(HUB) :]
        peer = self._peers.get(sender)
        if peer:
            peer.heard = now
        if receiver != HUB:
            if peer and peer.admitted and receiver in self._peers:
                self._xpub.send(head, zmq.SNDMORE)
                self._xpub.send(packed)
            return
        try:
            message = decode(packed)
        except ValueError:
            yield from self._evict(sender, "it sent an invalid message")
            return
        if isinstance(message, Hello):
            self._peers.setdefault(sender, _Peer(now)).hello = message
            yield from self._admit(sender)
        elif peer and isinstance(message, ExtendTimeout):
            peer.excused = message.seconds
        elif peer and peer.admitted and not isinstance(message, Heartbeat):
            if isinstance(message, Ready):
                peer.loading = False
            elif isinstance(message, MemberLeft):
                del self._peers[sender]
            yield sender, message

    def _subscription(self, frame: bytes, now: float) -> Iterator[tuple[str, Message]]:
        member = frame[1:].decode("latin-1")
        if frame[:1] == b"\x01":
            self._peers.setdefault(member, _Peer(now)).subscribed = True
            yield from self._admit(member)
        else:
            yield from self._evict(member, "its connection closed")

    def _admit(self, member: str) -> Iterator[tuple[str, Message]]:
        peer = self._peers[member]
        if peer.hello and peer.subscribed:
            if peer.hello.protocol == PROTOCOL:
                yield member, peer.hello
            else:
                reason = f"this process speaks bus protocol {peer.hello.protocol} and the scheduler {PROTOCOL}"
                self.send(member, Evict(reason=reason, final=True))

    def _evict(self, member: str, reason: str) -> Iterator[tuple[str, Message]]:
        peer = self._peers.get(member)
        self.send(member, Evict(reason=reason))
        if peer and peer.admitted:
            yield member, MemberLeft(reason=reason)

    def _check(self, now: float) -> Iterator[tuple[str, Message]]:
        stalled, self._last_check, self._beats = now - self._last_check > self._timeout / 2, now, not self._beats
        for member in list(self._peers):
            if (peer := self._peers.get(member)) is None:  # dismissed with another rank of its group
                continue
            if stalled:  # the silence was ours
                peer.heard = now
            extra = STARTUP_GRACE_SECONDS if peer.admitted and peer.loading else peer.excused
            if now - peer.heard > self._timeout + extra:
                yield from self._evict(member, f"it was silent for {now - peer.heard:.1f} s")
            elif peer.admitted and self._beats:
                self.send(member, Heartbeat())
