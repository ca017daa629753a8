"""An operator's short stay on the bus. Unlike a service, it gives up where the link is lost."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection, ConnectionLostError
from tokenbus_common.bus.heartbeat import BEATS_PER_TIMEOUT
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import Message
from tokenbus_common.protocol.control import HUB, PROTOCOL, Evict, Hello, MemberLeft, Ready, Welcome
from tokenbus_common.settings import SharedSettings

ANSWER_SECONDS = 10.0
Awaited = TypeVar("Awaited", bound=Message)


class OperatorConnection:
    def __init__(self, link: BusConnection) -> None:
        self.send, self._link = link.send, link
        self.shared, self.ready = SharedSettings(), False

    def messages(self, seconds: float) -> Iterator[Message]:
        """What comes within that time, with a fresh roster for every beat."""
        heard = next_beat = time.monotonic()
        deadline = heard + seconds
        while (now := time.monotonic()) < deadline:
            if now >= next_beat:
                if self.ready:
                    self.send(HUB, Ready())  # a sign of life, too
                next_beat = now + self.shared.member_timeout / BEATS_PER_TIMEOUT
            if received := self._link.receive(min(next_beat, deadline) - now):
                heard, message = time.monotonic(), received[1]
                if isinstance(message, Evict):
                    raise ConnectionLostError(message.reason)
                yield message
            elif now - heard > self.shared.member_timeout:
                raise ConnectionLostError("the scheduler is silent")

    def expect(self, kind: type[Awaited]) -> Awaited:
        for message in self.messages(ANSWER_SECONDS):
            if isinstance(message, kind):
                return message
        raise ConnectionLostError("the scheduler does not answer")


@contextmanager
def connect_operator(address: BusAddress) -> Iterator[OperatorConnection]:
    link = BusConnection(address, "operator")
    try:
        visit = OperatorConnection(link)
        visit.send(HUB, Hello(protocol=PROTOCOL, role="operator", host=socket.gethostname(), pid=os.getpid()))
        visit.shared, visit.ready = visit.expect(Welcome).settings, True
        yield visit
    except ConnectionLostError as error:
        raise FatalError(f"cannot use the bus at {address.name}: {error}") from None
    finally:
        link.send(HUB, MemberLeft(reason="its command has ended", graceful=True))
        link.close(linger_ms=200)
