"""The loops that services run in. A core takes messages and returns messages; its loop owns sockets and signals."""

import gc
import math
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Protocol

import zmq

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.connection import BlamelessRejoinError, BusConnection, ConnectionLostError
from tokenbus_common.bus.heartbeat import BUSY_GRACE_SECONDS, Heartbeater
from tokenbus_common.bus.hub import Hub
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import InvalidAttemptError, Message, Outbox, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Evict, ExtendTimeout, Heartbeat, Ready, Role, Welcome
from tokenbus_common.protocol.kv_transfer import Drained, Draining
from tokenbus_common.settings import SharedSettings
from tokenbus_common.tracing import configure_tracing

RECONNECT_DELAY = 0.2  # seconds between attempts to reach the hub
EVICTED_RECONNECT_DELAY = 1.0  # for a member that was admitted, but dropped before it was ready
MAX_POLL_INTERVALS = 1.25  # a little over one heartbeat interval, so that only the hub's heartbeat wakes an idle member
SHUT_DOWN_SHARE = 0.2  # of a drain's time, which is kept for the core's `shut_down`
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Core:
    """A service's logic, with no sockets and no clock of its own."""

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        """Handle one message. A member's core gets a Welcome first, and sends Ready once it can work."""
        raise NotImplementedError

    def tick(self, now: float) -> Outbox:
        """Called after each burst of messages, and at least once in every heartbeat interval."""
        return []

    def poll_timeout(self) -> float:
        """The seconds that may pass before the next tick."""
        return math.inf

    def reset(self, now: float) -> None:
        """Called when the connection to the hub is lost, and with it all that the bus knew of this member."""

    def shut_down(self, deadline: float) -> None:
        """Called when the member has left the bus for good. `deadline` is on the monotonic clock."""


class Observer(Protocol):
    """Is told all that goes into a core and comes out of it, in order. A payload is an encoded message."""

    def on_receive(self, sender: str, message: Message, payload: bytes, now: float) -> None: ...

    def on_tick(self, now: float) -> None: ...

    def on_send(self, receiver: str, payload: bytes) -> None: ...


class ServiceLoop:
    """Keeps a member's core on the bus, and joins again under a new id whenever the connection is lost.

    A process with an event loop of its own calls `run_once` instead of `run`. It sets `on_connection`, which is
    called with each new connection, and with None before that connection closes.
    """

    def __init__(self, role: Role, core: Core, address: BusAddress, heartbeater: Heartbeater) -> None:
        self.on_connection: Callable[[BusConnection | None], None] = lambda connection: None
        self._role = role
        self._core = core
        self._address = address
        self._heartbeater = heartbeater
        self._state = heartbeater.add_bus()
        self._connection: BusConnection | None = None
        self._admitted = False
        self._last_heard = 0.0
        self._reconnect_at = 0.0
        self._last_logged_cause = ""
        self._stop_deadline = math.inf
        self._is_released = False  # Whether the scheduler has sent Drained on this connection.

    def run(self, drain_seconds: float = 0) -> None:
        """Serve until SIGTERM or SIGINT, and for up to `drain_seconds` more, until the scheduler answers Draining."""
        _on_stop_signal(partial(self._stop, drain_seconds))
        with suppress(SystemExit):
            while not self._has_drained():
                self.run_once(min(self.poll_timeout(), max(0, self._stop_deadline - time.monotonic())))
        self.leave()
        drain_deadline = self._stop_deadline + SHUT_DOWN_SHARE * drain_seconds  # infinite if no drain has begun
        self._core.shut_down(min(drain_deadline, time.monotonic() + drain_seconds))
        flush_connections()

    def _stop(self, drain_seconds: float) -> None:
        if not drain_seconds or not self._connection or not self._state.ready:
            raise SystemExit
        self._stop_deadline = time.monotonic() + (1 - SHUT_DOWN_SHARE) * drain_seconds
        # The signal may have interrupted a send, which holds the connection's lock.
        threading.Thread(target=self._connection.send, args=(HUB, Draining()), daemon=True).start()

    def _has_drained(self) -> bool:
        if self._stop_deadline == math.inf:
            return False
        return self._is_released or not self._connection or time.monotonic() >= self._stop_deadline

    def leave(self) -> None:
        """Leave the bus for good. The scheduler and the gateways continue this member's work elsewhere."""
        self._heartbeater.remove_bus(self._state)
        if self._connection:
            self.on_connection(None)
            self._connection.leave("it was asked to stop")

    def poll_timeout(self) -> float:
        """The seconds that may pass before the next `run_once`, if no message arrives."""
        max_wait = MAX_POLL_INTERVALS * self._heartbeater.interval if self._connection else RECONNECT_DELAY
        return min(self._core.poll_timeout(), max_wait)

    def run_once(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for a message, handle it, and tick. Returns whether more may be waiting."""
        self._heartbeater.progress()
        if self._connection is None and time.monotonic() >= self._reconnect_at:
            self._connect()
        if self._connection is None:
            time.sleep(timeout)
        try:
            received = self._connection.receive(timeout) if self._connection else None
            now = time.monotonic()
            if received:
                sender, message = received
                self._handle(sender, message, now)
                # The hub's heartbeats queued up behind this message, so the time that it took is not silence.
                now = time.monotonic()
                self._last_heard = now
            elif self._connection and now - self._last_heard > self._max_silence():
                raise ConnectionLostError("the scheduler is silent")
            self._send(self._core.tick(now))
        except InvalidAttemptError as error:
            log.warning("a request is invalid on the bus", request=error.route.request_id)
            self._send([(error.route.gateway, error.to_failed())])
            return True
        except ConnectionLostError as error:
            self._disconnect(cause=str(error), is_graceful=isinstance(error, BlamelessRejoinError))
            return False
        return received is not None

    def _max_silence(self) -> float:
        """The connection to a frozen hub closes by itself (see pings.py), so a silent hub may be only busy."""
        grace = BUSY_GRACE_SECONDS if self._admitted else 0
        return self._state.shared.member_timeout + grace

    def _connect(self) -> None:
        connection = BusConnection(self._address, self._role)
        connection.send_hello()
        self._connection = connection
        self._is_released = False
        self._state.send_heartbeat = partial(connection.send, HUB, Heartbeat())
        self._last_heard = time.monotonic()
        self.on_connection(connection)

    def _handle(self, sender: str, message: Message, now: float) -> None:
        if isinstance(message, Evict):
            if message.final and len(self._heartbeater.buses) == 1:  # A gateway goes on for its other buses.
                raise FatalError(f"refused: {message.reason}")
            raise ConnectionLostError(message.reason)
        if isinstance(message, Welcome):
            self._admitted = True
            self._state.shared = message.settings
            if message.protocol != PROTOCOL:
                log.info("the bus is one version back", bus=self._address.name, protocol=message.protocol)
            configure_tracing(self._role, message.settings)
        if isinstance(message, Drained):
            self._is_released = True
        elif not isinstance(message, Heartbeat):
            self._send(self._core.receive(sender, message, now))

    def _send(self, outbox: Outbox) -> None:
        for receiver, message in outbox:
            assert self._connection, "a core sends nothing between a reset and a welcome"
            if isinstance(message, Ready):
                _freeze_startup_heap()
                self._heartbeater.set_ready(self._state, True)
            elif isinstance(message, ExtendTimeout):
                self._heartbeater.extend_timeout(message.seconds)
            self._connection.send(receiver, message)

    def _disconnect(self, cause: str, is_graceful: bool) -> None:
        assert self._connection
        self.on_connection(None)
        if is_graceful:
            self._connection.leave(cause)
        else:
            self._connection.close()
        self._connection = None
        self._reconnect_at = time.monotonic() + self._reconnect_delay()
        if not self._admitted:
            self._log_waiting(cause)
            return
        log.warning("left the bus; joining again", cause=cause)
        self._admitted = False
        self._last_logged_cause = ""
        self._core.reset(time.monotonic())
        self._heartbeater.set_ready(self._state, False)
        self._heartbeater.extend_timeout(0)

    def _reconnect_delay(self) -> float:
        if self._state.ready:
            return 0
        return EVICTED_RECONNECT_DELAY if self._admitted else RECONNECT_DELAY

    def _log_waiting(self, cause: str) -> None:
        if cause != self._last_logged_cause:
            _freeze_startup_heap()  # the wait may be long, and garbage must not pile up meanwhile
            self._last_logged_cause = cause
            log.info("waiting for the scheduler", bus=self._address.name, cause=cause)


def flush_connections() -> None:
    """Wait until the last messages have gone out, after this process has left every bus."""
    zmq.Context.instance().term()


def run_hub(
    core: Core,
    address: BusAddress,
    shared: SharedSettings,
    heartbeater: Heartbeater,
    own_messages: SimpleQueue[Message],
    observer: Observer | None = None,
) -> None:
    """Open the bus, and run the scheduler's core on it until SIGTERM or SIGINT.

    Another thread may put messages into `own_messages`, which the core receives as from HUB.
    """
    state = heartbeater.add_bus()
    state.shared = shared
    _on_stop_signal(sys.exit)
    configure_tracing("scheduler", shared)
    hub = Hub(address, shared.member_timeout)
    _freeze_startup_heap()
    heartbeater.set_ready(state, True)

    def send(outbox: Outbox) -> None:
        for receiver, message in outbox:
            payload = encode(message)
            if observer:
                observer.on_send(receiver, payload)
            hub.send(receiver, message, payload)

    def deliver(sender: str, message: Message, now: float) -> None:
        if observer:
            observer.on_receive(sender, message, hub.payload_of(message), now)
        send(core.receive(sender, message, now))

    try:
        while True:
            has_subscriptions = hub.wait(core.poll_timeout(), time.monotonic())
            now = time.monotonic()
            heartbeater.progress()
            for sender, message in hub.receive(now, has_subscriptions):
                deliver(sender, message, now)
            while not own_messages.empty():
                deliver(HUB, own_messages.get(), now)
            if observer:
                observer.on_tick(now)
            send(core.tick(now))
    except SystemExit:
        hub.close()


def _on_stop_signal(action: Callable[[], None]) -> None:
    """The first signal calls `action` in the main thread. A second one ends the process at once."""

    def stop(_signum: int, _frame: object) -> None:
        for signum in STOP_SIGNALS:
            signal.signal(signum, signal.SIG_DFL)
        action()

    for signum in STOP_SIGNALS:
        signal.signal(signum, stop)


def _freeze_startup_heap() -> None:
    """Turn garbage collection on, but exempt the objects of start-up: a full pass over them would stall streams."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()
