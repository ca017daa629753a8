"""Requests to the SDK port, on the SDK's channel but without its client.

The client hands each piece from its thread to the caller's, which costs more than the piece does. It also continues
the requests of a lost gateway, which would hide the loss.
"""

import asyncio
import itertools
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import zmq

from tokenbus.channel import PING_SECONDS, Channel, ChannelLostError, Keys
from tokenbus.connection import request_for
from tokenbus_cli.bench.clients.interface import Reply, ReplyError, Server
from tokenbus_cli.bench.load import Job
from tokenbus_cli.bench.wording import Wording

MAX_FRAMES_AT_ONCE = 64  # then the event loop runs, so that the requests that have ended start their successors

Outcome = asyncio.Future[ReplyError | None]  # None for success


@dataclass(frozen=True, slots=True)
class _OpenRequest:
    reply: Reply
    outcome: Outcome


class SdkClient:
    def __init__(self, server: Server, wording: Wording) -> None:
        self.model = server.model
        self._url = server.url
        self._wording = wording
        self._keys = Keys(server.server_key.encode() if server.server_key else None, server.api_key)
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._channel: Channel | None = None
        self._request_ids = itertools.count()
        self._open_requests: dict[int, _OpenRequest] = {}
        self._welcome: Outcome = self._loop.create_future()
        self._tick()

    async def connect(self) -> None:
        self._open_channel()
        if failure := await self._welcome:
            raise failure

    async def generate(self, job: Job) -> Reply:
        fields = self._wording.sampling(job, model=self.model)
        request = request_for(self._wording.prompt(job), fields, chat=self._wording.prompts == "chat")
        request = {name: value for name, value in request.items() if value is not None}
        channel = self._open_channel()
        request_id = next(self._request_ids)
        self._send(channel, {"type": "generate", "id": request_id, "request": request})
        opened = _OpenRequest(Reply(), self._loop.create_future())
        self._open_requests[request_id] = opened
        try:
            if failure := await opened.outcome:
                raise failure
            return opened.reply
        finally:
            del self._open_requests[request_id]
            if opened.outcome.cancelled() and channel is self._channel:
                self._send(channel, {"type": "cancel", "id": request_id})

    def close(self) -> None:
        self._timer.cancel()
        self._close_channel()
        self._context.destroy()

    def _open_channel(self) -> Channel:
        if self._channel is None:
            try:
                self._channel = Channel(self._context, self._url, self._keys, perf_counter())
            except zmq.ZMQError as error:
                raise ReplyError(f"cannot connect: {error}") from None
            self._poller = zmq.Poller()
            for socket in self._channel.sockets:
                self._poller.register(socket, zmq.POLLIN)
                self._loop.add_reader(socket.fileno(), self._receive)
            self._loop.call_soon(self._receive)
        return self._channel

    def _close_channel(self) -> None:
        if self._channel:
            for socket in self._channel.sockets:
                self._loop.remove_reader(socket.fileno())
            self._channel.close(linger_ms=200)
            self._channel = None

    def _send(self, channel: Channel, command: dict[str, Any]) -> None:
        channel.send(command)
        self._loop.call_soon(self._receive)  # ZeroMQ's descriptor is edge-triggered, and a send may swallow an edge

    def _tick(self) -> None:
        """The channel pings from within `receive`, so that must run even when nothing arrives."""
        self._timer = self._loop.call_later(PING_SECONDS / 4, self._tick)
        self._receive()

    def _receive(self) -> None:
        channel = self._channel
        if channel is None:
            return
        try:
            ready = self._poller.poll(0)
            for _ in range(MAX_FRAMES_AT_ONCE):
                now = perf_counter()
                for message in channel.receive(dict(ready), now):
                    self._handle(message, now)
                ready = self._poller.poll(0)
                if not ready:
                    return
            self._loop.call_soon(self._receive)
        except ChannelLostError as error:
            self._close_channel()
            _settle(self._welcome, ReplyError(str(error)))
            for request in self._open_requests.values():
                _settle(request.outcome, ReplyError(str(error)))

    def _handle(self, message: dict[str, Any], now: float) -> None:
        kind = message["type"]
        request = self._open_requests.get(message.get("id", -1))
        if request and kind == "piece":
            reply = request.reply
            if message["token_ids"] or not reply.arrival_times:
                reply.arrival_times.append(now)
            if "usage" in message:
                reply.finish_reason = message["finish_reason"]
                reply.set_usage(message["usage"])
                _settle(request.outcome, None)
        elif request and kind == "error":
            _settle(request.outcome, ReplyError(f"{message['code']}: {message['message']}"))
        elif kind == "welcome":
            _settle(self._welcome, None)
        elif kind == "error" and message["id"] is None:
            raise ChannelLostError(message["message"])


def _settle(outcome: Outcome, failure: ReplyError | None) -> None:
    if not outcome.done():
        outcome.set_result(failure)
