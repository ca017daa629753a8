"""Routes a client's calls to gateways, and continues them through another gateway when one is lost.

Everything here runs on the dispatcher's thread.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import zmq

from tokenbus.channel import Channel, ChannelLostError, Keys
from tokenbus.errors import (
    ERROR_BY_CODE,
    AuthenticationError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    TokenbusError,
    UnavailableError,
)
from tokenbus.piece import Piece, parse_piece

TICK_SECONDS = 0.05  # between two checks of timeouts
RETRY_SECONDS = 0.2  # before a gateway that has failed or refused is tried again
CLOSE_LINGER_MS = 200  # for the last cancels to leave

# A reply's first piece has these. They go back beside the request, so that another gateway continues the reply with
# the same model, the same prompt and the same images.
PINNED_FIELDS = ("model_digest", "prompt_time", "images_digest")

Event = Piece | TokenbusError | None  # None means that the call was cancelled.


@dataclass(eq=False)
class Gateway:
    address: str
    channel: Channel | None = None
    last_failure_time: float = -math.inf
    is_serving: bool | None = None  # according to the last pong; None before the first


@dataclass(eq=False)
class Call:
    """One request, from its submission to its last event."""

    request: dict[str, Any]
    traceparent: str | None
    deliver: Callable[[Event], None]
    deadline: float  # for the whole reply
    connect_deadline: float  # for a gateway to open the request; infinite while one has it open
    id: int = -1  # new with each gateway, so that what an earlier gateway still sends is ignored
    gateway: Gateway | None = None
    output_token_ids: list[int] = field(default_factory=list)
    pins: dict[str, str] = field(default_factory=dict)  # the PINNED_FIELDS that its pieces have had
    failures: dict[str, str] = field(default_factory=dict)  # causes by address, since the request was last opened


class Router:
    def __init__(self, addresses: list[str], keys: Keys, reconnect_timeout: float, poller: zmq.Poller) -> None:
        self._gateways = [Gateway(address) for address in dict.fromkeys(addresses)]
        self._keys = keys
        self._reconnect_timeout = reconnect_timeout
        self._poller = poller
        self._context = zmq.Context()
        self._next_tick_time = 0.0

        # The dicts without values are ordered sets.
        self.calls: dict[Call, None] = {}
        self._unsent: dict[Call, None] = {}
        self._sent_by_id: dict[int, Call] = {}
        self._ids = itertools.count()

    def add(self, call: Call) -> None:
        self.calls[call] = None
        self._unsent[call] = None

    def cancel(self, call: Call, error: TokenbusError | None = None) -> None:
        """End a call here and at its gateway. A call that has already ended is left alone."""
        if call in self.calls:
            self._send_cancel(call)
            self._end(call, error)

    def step(self, ready: dict[Any, int], now: float) -> None:
        """Handle the result of one poll."""
        for gateway in self._gateways:
            self._receive(gateway, ready, now)
        if now >= self._next_tick_time:
            self._next_tick_time = now + TICK_SECONDS
            self._cancel_overdue_calls(now)
            self._leave_stalled_gateways(now)
        if self._unsent:
            self._send_unsent(now)

    def close(self, cause: str) -> None:
        for call in list(self.calls):
            self.cancel(call, TokenbusError(cause))
        for gateway in self._gateways:
            if gateway.channel:
                gateway.channel.close(linger_ms=CLOSE_LINGER_MS)
        self._context.destroy()

    def _send_unsent(self, now: float) -> None:
        # A tie goes to the earlier address, so the first gateway is used until it fails.
        gateway = min(self._gateways, key=lambda gateway: (not gateway.is_serving, gateway.last_failure_time))
        if now < gateway.last_failure_time + RETRY_SECONDS:
            return
        channel = self._connect(gateway, now)
        for call in self._unsent:
            call.gateway = gateway
            call.id = next(self._ids)
            self._sent_by_id[call.id] = call
            request = {**call.request, "output": call.output_token_ids}
            command = {"type": "generate", "id": call.id, "request": request, "traceparent": call.traceparent}
            channel.send(command | call.pins)
        self._unsent.clear()

    def _send_cancel(self, call: Call) -> None:
        if call.gateway and call.gateway.channel:
            call.gateway.channel.send({"type": "cancel", "id": call.id})

    def _connect(self, gateway: Gateway, now: float) -> Channel:
        if gateway.channel is None:
            gateway.channel = Channel(self._context, gateway.address, self._keys, now)
            for socket in gateway.channel.sockets:
                self._poller.register(socket, zmq.POLLIN)
        return gateway.channel

    def _receive(self, gateway: Gateway, ready: dict[Any, int], now: float) -> None:
        if gateway.channel is None:
            return
        try:
            for reply in gateway.channel.receive(ready, now):
                call = self._sent_by_id.get(reply.get("id", -1))
                if call is None:
                    self._on_gateway_reply(gateway, reply)
                elif reply["type"] == "piece":
                    self._on_piece(call, reply)
                elif reply["type"] == "opened":
                    call.connect_deadline = math.inf
                    call.failures = {}
                elif reply["type"] == "error":
                    self._on_error(call, reply, now)
        except ChannelLostError as error:
            self._on_channel_lost(gateway, str(error), now)

    def _on_piece(self, call: Call, reply: dict[str, Any]) -> None:
        call.output_token_ids += reply["token_ids"]
        if "model_digest" in reply:
            call.pins = {name: reply[name] for name in PINNED_FIELDS if name in reply}
        if "adapter_digest" in reply:
            # The digest keeps another adapter of the same name from continuing the reply.
            call.request["adapter_digest"] = reply["adapter_digest"]
        if "usage" in reply:
            self._end(call, parse_piece(reply))
        else:
            call.deliver(parse_piece(reply))

    def _on_error(self, call: Call, reply: dict[str, Any], now: float) -> None:
        assert call.gateway
        code = reply["code"]
        if code == "draining":
            call.gateway.is_serving = False
            self._retry(call, reply["message"], now)
        elif code == "overloaded" and call.output_token_ids:
            # A reply that has begun waits for capacity, where a new request is refused.
            self._retry(call, reply["message"], now)
        else:
            error = ERROR_BY_CODE.get(code, ServerError)(reply["message"])
            if isinstance(error, OverloadedError):
                error.retry_after = reply.get("retry_after")
            self._end(call, error)

    def _on_gateway_reply(self, gateway: Gateway, reply: dict[str, Any]) -> None:
        """Handle a reply that belongs to no open call. An error without an id ends the channel."""
        if reply["type"] == "pong":
            gateway.is_serving = reply["serving"]
        elif reply["type"] == "error" and reply["id"] is None:
            if reply["code"] == "unauthorized":
                for call in self._calls_at(gateway):
                    self._end(call, AuthenticationError(reply["message"]))
            raise ChannelLostError(reply["message"])

    def _on_channel_lost(self, gateway: Gateway, cause: str, now: float) -> None:
        assert gateway.channel
        for socket in gateway.channel.sockets:
            self._poller.unregister(socket)
        gateway.channel.close()
        gateway.channel = None
        gateway.last_failure_time = now
        gateway.is_serving = None
        for call in self._calls_at(gateway):
            self._retry(call, cause, now)

    def _cancel_overdue_calls(self, now: float) -> None:
        overdue = [call for call in self.calls if now > call.deadline]
        for call in overdue:
            self.cancel(call, RequestTimeoutError("the reply was not complete in time"))

    def _leave_stalled_gateways(self, now: float) -> None:
        """A gateway that is cut off from its bus keeps calls waiting, which another gateway may serve at once."""
        stalled = [call for call in self._sent_by_id.values() if call.gateway and call.gateway.is_serving is False]
        if not stalled:
            return
        for gateway in self._gateways:
            if now > gateway.last_failure_time + RETRY_SECONDS:
                self._connect(gateway, now)
        if any(gateway.is_serving for gateway in self._gateways):
            for call in stalled:
                self._send_cancel(call)
                self._retry(call, "it is cut off from its services", now)

    def _retry(self, call: Call, cause: str, now: float) -> None:
        """Queue a call to be sent again, or fail it once its time is up and every gateway has been tried."""
        assert call.gateway
        call.gateway.last_failure_time = now
        call.failures[call.gateway.address] = cause
        call.gateway = None
        del self._sent_by_id[call.id]
        self._unsent[call] = None

        if call.connect_deadline == math.inf:
            call.connect_deadline = now + self._reconnect_timeout
        tried_every_gateway = len(call.failures) == len(self._gateways)
        if now > call.connect_deadline and tried_every_gateway:
            causes = "; ".join(f"{address}: {cause}" for address, cause in call.failures.items())
            self._end(call, UnavailableError(f"no tokenbus gateway takes the request ({causes})"))

    def _end(self, call: Call, last_event: Event) -> None:
        del self.calls[call]
        self._unsent.pop(call, None)
        self._sent_by_id.pop(call.id, None)
        call.deliver(last_event)

    def _calls_at(self, gateway: Gateway) -> list[Call]:
        return [call for call in self.calls if call.gateway is gateway]
