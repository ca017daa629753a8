"""What every service runs in. A core takes messages and returns messages; its shell owns sockets and signals."""

import gc
import math
import os
import signal
import socket
import time
from collections.abc import Callable

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BusConnection, ConnectionLostError
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.hub import Hub
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import (
    HUB,
    PROTOCOL,
    Evict,
    ExtendTimeout,
    Heartbeat,
    Hello,
    MemberLeft,
    Ready,
    Role,
    Welcome,
)
from tokenbus_common.tracing import configure_tracing

REJOIN_PAUSE = 0.2
TURNED_AWAY_PAUSE = 1.0  # for a member that was dropped before it was ready


class Core:
    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        """A member's core gets a Welcome first, and answers with Ready once it can work."""
        raise NotImplementedError

    def tick(self, now: float) -> Outbox:
        """Called after each run of messages, and at least once in every heartbeat."""
        return []

    def poll_timeout(self) -> float:
        """The seconds that may pass before the next tick."""
        return math.inf

    def reset(self, now: float) -> None:
        """The link to the hub is lost, and with it whatever the bus knew of this member."""


class ServiceLoop:
    """Keeps a core on the bus, joining again under a new id whenever the link is lost."""

    def __init__(self, role: Role, core: Core, address: BusAddress, pulse: Heartbeater) -> None:
        self._role, self._core, self._address, self._pulse = role, core, address, pulse
        self._link: BusConnection | None = None
        self._heard = self._next_join = 0.0
        self._welcomed = False
        self._complaint = ""
        self.on_connection: Callable[[BusConnection | None], None] = lambda link: (
            None
        )  # for a core that lives in an event loop

    def run(self) -> None:
        _exit_on_signals()
        try:
            while True:
                self.run_once(self.poll_timeout())
        except SystemExit:
            self.leave()

    def leave(self) -> None:
        """Hand the work on: the scheduler and the gateways continue it elsewhere."""
        if self._link:
            self._link.send(HUB, MemberLeft(reason="it was asked to stop", graceful=True))
            self.on_connection(None)
            self._link.close(linger_ms=200)
            self._link.sockets[0].context.term()

    def poll_timeout(self) -> float:
        """A little over a beat, so that an idle member wakes only for the hub's."""
        return min(self._core.poll_timeout(), 1.25 * self._pulse.interval if self._link else REJOIN_PAUSE)

    def run_once(self, seconds: float) -> bool:
        """Wait that long for a message, deal with it, and tick. Says whether there may be more to receive."""
        self._pulse.progress()
        if self._link is None and time.monotonic() >= self._next_join:
            self._join()
        try:
            if self._link is None:
                time.sleep(seconds)
            received = self._link.receive(seconds) if self._link else None
            now = time.monotonic()
            if received:
                self._handle(*received, now)
                now = self._heard = time.monotonic()  # the hub's beats wait behind this one, however long it took
            elif self._link and now - self._heard > self._pulse.shared.member_timeout:
                raise ConnectionLostError("the scheduler is silent")
            self._post(self._core.tick(now))
        except ConnectionLostError as error:
            self._drop(error)
            return False
        return received is not None

    def _join(self) -> None:
        link = self._link = BusConnection(self._address, self._role)
        link.send(HUB, Hello(protocol=PROTOCOL, role=self._role, host=socket.gethostname(), pid=os.getpid()))
        self._pulse.on_beat = lambda: link.send(HUB, Heartbeat())
        self._heard = time.monotonic()
        self.on_connection(link)

    def _handle(self, sender: str, message: Message, now: float) -> None:
        if isinstance(message, Evict):
            raise FatalError(f"refused: {message.reason}") if message.final else ConnectionLostError(message.reason)
        if isinstance(message, Welcome):
            self._pulse.shared, self._welcomed = message.settings, True
            configure_tracing(self._role, message.settings)
        if not isinstance(message, Heartbeat):
            self._post(self._core.receive(sender, message, now))

    def _post(self, mail: Outbox) -> None:
        for receiver, message in mail:
            assert self._link, "a core sends nothing between a reset and a welcome"
            if isinstance(message, Ready):
                _settle_heap()
                self._pulse.set_ready(True)
            elif isinstance(message, ExtendTimeout):
                self._pulse.extend_timeout(message.seconds)
            self._link.send(receiver, message)

    def _drop(self, error: ConnectionLostError) -> None:
        assert self._link
        self.on_connection(None)
        self._link.close()
        pause = 0 if self._pulse.ready else TURNED_AWAY_PAUSE if self._welcomed else REJOIN_PAUSE
        self._link, self._next_join = None, time.monotonic() + pause
        if self._welcomed:
            log.warning("left the bus; joining again", cause=str(error))
            self._welcomed, self._complaint = False, ""
            self._core.reset(time.monotonic())
            self._pulse.set_ready(False)
            self._pulse.extend_timeout(0)
        elif self._complaint != str(error):
            _settle_heap()  # the wait may be long
            self._complaint = str(error)
            log.info("waiting for the scheduler", bus=self._address.name, cause=self._complaint)


def run_hub(core: Core, address: BusAddress, pulse: Heartbeater) -> None:
    _exit_on_signals()
    configure_tracing("scheduler", pulse.shared)
    hub = Hub(address, pulse.shared.member_timeout)
    _settle_heap()
    pulse.set_ready(True)

    def post(mail: Outbox) -> None:
        for receiver, message in mail:
            hub.send(receiver, message)

    try:
        while True:
            subscriptions = hub.wait(core.poll_timeout(), time.monotonic())
            now = time.monotonic()
            pulse.progress()
            for sender, message in hub.receive(now, subscriptions):
                post(core.receive(sender, message, now))
            post(core.tick(now))
    except SystemExit:
        hub.close()


def _exit_on_signals() -> None:
    def stop(_number: int, _frame: object) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        raise SystemExit

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)


def _settle_heap() -> None:
    """Exempt what start-up left behind from garbage collection, whose full passes would otherwise stall streams."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
