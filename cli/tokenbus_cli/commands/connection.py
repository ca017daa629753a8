"""An operator command's connection to the bus. Unlike a service, a command fails when its connection is lost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection, ConnectionLostError
from tokenbus_common.bus.heartbeat import BUSY_GRACE_SECONDS, HEARTBEATS_PER_TIMEOUT
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.codec import Message
from tokenbus_common.protocol.control import HUB, Evict, Ready, Welcome
from tokenbus_common.settings import SharedSettings

REPLY_TIMEOUT = 10.0
MessageType = TypeVar("MessageType", bound=Message)


class OperatorConnection:
    def __init__(self, address: BusAddress) -> None:
        self.shared = SharedSettings()  # the defaults hold until the scheduler's settings arrive
        self._connection = BusConnection(address, "operator")
        self.model_name = ""
        self._admitted = False

    def join(self) -> None:
        self._connection.send_hello()
        welcome = self.expect(Welcome)
        self.shared = welcome.settings
        self.model_name = welcome.model.name
        self._admitted = True

    def leave(self) -> None:
        self._connection.leave("its command has ended")

    def send(self, receiver: str, message: Message) -> None:
        self._connection.send(receiver, message)

    def messages(self, timeout: float) -> Iterator[Message]:
        """Yield what arrives within `timeout` seconds, which includes a ClusterStatus in every heartbeat interval."""
        now = time.monotonic()
        deadline = now + timeout
        last_heard = now
        next_heartbeat = now
        while now < deadline:
            if now >= next_heartbeat:
                if self._admitted:
                    self.send(HUB, Ready())  # serves as a heartbeat, and the scheduler answers with a ClusterStatus
                next_heartbeat = now + self.shared.member_timeout / HEARTBEATS_PER_TIMEOUT
            received = self._connection.receive(min(next_heartbeat, deadline) - now)
            if received:
                last_heard = time.monotonic()
                _, message = received
                if isinstance(message, Evict):
                    raise ConnectionLostError(message.reason)
                yield message
            elif now - last_heard > self.shared.member_timeout + BUSY_GRACE_SECONDS:
                raise ConnectionLostError("the scheduler is silent")
            now = time.monotonic()

    def expect(self, message_type: type[MessageType]) -> MessageType:
        """Wait for a message of this type, and skip all others."""
        for message in self.messages(REPLY_TIMEOUT):
            if isinstance(message, message_type):
                return message
        raise ConnectionLostError("the scheduler does not answer")


@contextmanager
def connect_operator(address: BusAddress, model_name: str | None = None) -> Iterator[OperatorConnection]:
    """Be a member of the bus for the length of the block. A lost connection becomes a FatalError."""
    connection = OperatorConnection(address)
    try:
        connection.join()
        if model_name and connection.model_name != model_name:
            raise FatalError(f"{address.name} serves {connection.model_name}, not {model_name} (--model)")
        yield connection
    except ConnectionLostError as error:
        raise FatalError(f"cannot use the bus at {address.name}: {error}") from None
    finally:
        connection.leave()
