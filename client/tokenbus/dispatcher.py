"""The thread that owns a client's sockets. When a gateway is lost, it continues the open calls through another."""

import itertools
import math
import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import zmq

from tokenbus.channel import Channel, ChannelLostError, Keys
from tokenbus.errors import (
    BY_CODE,
    AuthenticationError,
    RequestTimeoutError,
    ServerError,
    TokenbusError,
    UnavailableError,
)
from tokenbus.piece import Piece, read_piece

TICK_SECONDS = 0.05
RETRY_SECONDS = 0.2  # before a gateway that has failed or refused is tried again

Event = Piece | TokenbusError | None  # None: cancelled


@dataclass(eq=False)
class Call:
    request: dict[str, Any]
    traceparent: str | None
    deliver: Callable[[Event], None]
    deadline: float
    give_up: float  # if no gateway has taken it by then
    id: int = -1  # new with each gateway, so that what an earlier one still sends is ignored
    output: list[int] = field(default_factory=list)
    gateway: "Gateway | None" = None
    refusals: dict[str, str] = field(default_factory=dict)  # by address, since a gateway last took it


@dataclass(eq=False)
class Gateway:
    address: str
    channel: Channel | None = None
    failed: float = -math.inf  # when it last did
    serving: bool | None = None  # by its last pong


class Dispatcher:
    def __init__(self, addresses: list[str], keys: Keys, reconnect_timeout: float) -> None:
        self._gateways = [Gateway(address) for address in dict.fromkeys(addresses)]
        self._keys, self._reconnect_timeout = keys, reconnect_timeout
        self._calls: dict[Call, None] = {}
        self._placed: dict[int, Call] = {}
        self._ids = itertools.count()
        self._unplaced: dict[Call, None] = {}
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # safe in a finalizer, too
        self._lock, self._closing, self._running = threading.RLock(), False, True
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._context, self._poller = zmq.Context(), zmq.Poller()
        self._poller.register(self._ear, zmq.POLLIN)
        self._thread = threading.Thread(target=self._run, name="tokenbus", daemon=True)
        self._thread.start()

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._closing:
                raise TokenbusError("the client is closed")
            self._command(lambda: self._admit(call))

    def cancel(self, call: Call) -> None:
        self._command(lambda: self._end(call, None, tell_gateway=True))

    def close(self) -> None:
        with self._lock:
            self._closing = True
            self._command(lambda: setattr(self, "_running", False))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        with suppress(OSError):  # it is ringing already, or the thread has ended
            self._bell.send(b".")

    def _run(self) -> None:
        farewell, next_tick = "the client was closed", 0.0
        try:
            while self._running:
                ready = dict(self._poller.poll(int(1000 * (TICK_SECONDS if self._calls else 1))))
                now = time.monotonic()
                if self._ear.fileno() in ready:
                    self._ear.recv(4096)
                    self._obey()
                for gateway in self._gateways:
                    self._listen(gateway, ready, now)
                if now >= next_tick:
                    next_tick = now + TICK_SECONDS
                    self._expire(now)
                    self._leave_stalled_gateways(now)
                self._place(now)
        except Exception as error:  # no caller may be left waiting
            farewell = f"the client failed: {error!r}"
        with self._lock:
            self._closing = True
        self._obey()
        for call in list(self._calls):
            self._end(call, TokenbusError(farewell), tell_gateway=True)
        for gateway in self._gateways:
            if gateway.channel:
                gateway.channel.close(linger_ms=200)
        self._context.destroy()
        self._bell.close()
        self._ear.close()

    def _obey(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _admit(self, call: Call) -> None:
        self._calls[call] = self._unplaced[call] = None

    def _place(self, now: float) -> None:
        gateway = min(self._gateways, key=lambda each: (not each.serving, each.failed))  # the first, until it fails
        if not self._unplaced or now < gateway.failed + RETRY_SECONDS:
            return
        channel = self._dial(gateway, now)
        for call in self._unplaced:
            call.gateway, call.id = gateway, next(self._ids)
            self._placed[call.id] = call
            request = {**call.request, "output": call.output}
            channel.send({"type": "generate", "id": call.id, "request": request, "traceparent": call.traceparent})
        self._unplaced.clear()

    def _dial(self, gateway: Gateway, now: float) -> Channel:
        if gateway.channel is None:
            gateway.channel = Channel(self._context, gateway.address, self._keys, now)
            for each in gateway.channel.sockets:
                self._poller.register(each, zmq.POLLIN)
        return gateway.channel

    def _leave_stalled_gateways(self, now: float) -> None:
        """A gateway that is cut off from its bus keeps calls waiting, where another may serve them now."""
        stalled = [call for call in self._placed.values() if call.gateway and call.gateway.serving is False]
        for gateway in self._gateways if stalled else ():
            if now > gateway.failed + RETRY_SECONDS:
                self._dial(gateway, now)
        if any(gateway.serving for gateway in self._gateways):
            for call in stalled:
                self._withdraw(call)
                self._move(call, "it is cut off from its services", now)

    def _withdraw(self, call: Call) -> None:
        if call.gateway and call.gateway.channel:
            call.gateway.channel.send({"type": "cancel", "id": call.id})

    def _listen(self, gateway: Gateway, ready: dict[Any, int], now: float) -> None:
        if (channel := gateway.channel) is None:
            return
        try:
            for reply in channel.receive(ready, now):
                if call := self._placed.get(reply.get("id", -1)):
                    self._take(call, reply, now)
                elif reply["type"] == "pong":
                    gateway.serving = reply["serving"]
                elif reply["type"] == "error" and reply["id"] is None:
                    if reply["code"] == "unauthorized":
                        for call in [each for each in self._calls if each.gateway is gateway]:
                            self._end(call, AuthenticationError(reply["message"]))
                    raise ChannelLostError(reply["message"])
        except ChannelLostError as error:
            for each in channel.sockets:
                self._poller.unregister(each)
            channel.close()
            gateway.channel, gateway.failed, gateway.serving = None, now, None
            for call in [each for each in self._calls if each.gateway is gateway]:
                self._move(call, str(error), now)

    def _take(self, call: Call, reply: dict[str, Any], now: float) -> None:
        if reply["type"] == "piece":
            call.output += reply["token_ids"]
            if "adapter_digest" in reply:  # so that no other adapter of that name continues it
                call.request["adapter_digest"] = reply["adapter_digest"]
            if "usage" in reply:
                self._end(call, read_piece(reply))
            else:
                call.deliver(read_piece(reply))
        elif reply["type"] == "opened":
            call.give_up, call.refusals = math.inf, {}
        elif reply["type"] == "error":
            # A stream that is under way waits for room, where a new one is refused.
            if reply["code"] == "draining" and call.gateway:
                call.gateway.serving = False
            if reply["code"] == "draining" or (reply["code"] == "overloaded" and call.output):
                self._move(call, reply["message"], now)
            else:
                self._end(call, BY_CODE.get(reply["code"], ServerError)(reply["message"]))

    def _move(self, call: Call, cause: str, now: float) -> None:
        assert call.gateway
        call.gateway.failed, call.refusals[call.gateway.address] = now, cause
        call.gateway = self._unplaced[call] = None
        del self._placed[call.id]
        if call.give_up == math.inf:
            call.give_up = now + self._reconnect_timeout
        if now > call.give_up and len(call.refusals) == len(self._gateways):
            causes = "; ".join(f"{address}: {cause}" for address, cause in call.refusals.items())
            self._end(call, UnavailableError(f"no tokenbus gateway takes the request ({causes})"))

    def _expire(self, now: float) -> None:
        for call in [each for each in self._calls if now > each.deadline]:
            self._end(call, RequestTimeoutError("the reply was not complete in time"), tell_gateway=True)

    def _end(self, call: Call, event: Event, tell_gateway: bool = False) -> None:
        if call in self._calls:
            del self._calls[call]
            self._unplaced.pop(call, None)
            self._placed.pop(call.id, None)
            if tell_gateway:
                self._withdraw(call)
            call.deliver(event)
