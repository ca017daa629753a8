"""Requests to the SDK port, on the SDK's channel but not its client.

The client hands each piece from its thread to the caller's, which costs more than the piece does, and it continues
the requests of a lost gateway, which would hide the loss.
"""

import asyncio
import itertools
from time import perf_counter
from typing import Any

import zmq

from tokenbus.channel import PING_SECONDS, Channel, ChannelLostError, Keys
from tokenbus.connection import request_for
from tokenbus_cli.bench.interface import Reply, ReplyError, Server
from tokenbus_cli.bench.load import Job
from tokenbus_cli.bench.wording import Wording

FRAMES_AT_ONCE = 64  # then the requests that have ended may start their successors
Ending = asyncio.Future[ReplyError | None]


class SdkCaller:
    def __init__(self, server: Server, wording: Wording) -> None:
        self.model, self._url, self._wording = server.model, server.url, wording
        self._keys = Keys(server.server_key.encode() if server.server_key else None, server.api_key)
        self._loop, self._context = asyncio.get_running_loop(), zmq.Context()
        self._channel: Channel | None = None
        self._ids, self._open = itertools.count(), dict[int, tuple[Reply, Ending]]()
        self._welcome: Ending = self._loop.create_future()
        self._tick()

    async def greet(self) -> None:
        self._dial()
        if failure := await self._welcome:
            raise failure

    async def ask(self, job: Job) -> Reply:
        fields = self._wording.sampling(job, model=self.model)
        request = request_for(self._wording.prompt(job), fields, chat=self._wording.prompts == "chat")
        channel, id, reply, ended = self._dial(), next(self._ids), Reply(), self._loop.create_future()
        request = {name: value for name, value in request.items() if value is not None}
        self._send(channel, {"type": "generate", "id": id, "request": request})
        self._open[id] = reply, ended
        try:
            if failure := await ended:
                raise failure
            return reply
        finally:
            del self._open[id]
            if ended.cancelled() and channel is self._channel:
                self._send(channel, {"type": "cancel", "id": id})

    def close(self) -> None:
        self._timer.cancel()
        self._hang_up()
        self._context.destroy()

    def _dial(self) -> Channel:
        if self._channel is None:
            try:
                self._channel = Channel(self._context, self._url, self._keys, perf_counter())
            except zmq.ZMQError as error:
                raise ReplyError(f"cannot connect: {error}") from None
            self._poller = zmq.Poller()
            for socket in self._channel.sockets:
                self._poller.register(socket, zmq.POLLIN)
                self._loop.add_reader(socket.fileno(), self._listen)
            self._loop.call_soon(self._listen)
        return self._channel

    def _hang_up(self) -> None:
        if self._channel:
            for socket in self._channel.sockets:
                self._loop.remove_reader(socket.fileno())
            self._channel.close(linger_ms=200)
            self._channel = None

    def _send(self, channel: Channel, command: dict[str, Any]) -> None:
        channel.send(command)
        self._loop.call_soon(self._listen)  # ZeroMQ's descriptor signals edges, and a send may swallow one

    def _tick(self) -> None:
        self._timer = self._loop.call_later(PING_SECONDS / 4, self._tick)
        self._listen()

    def _listen(self) -> None:
        if (channel := self._channel) is None:
            return
        try:
            ready = self._poller.poll(0)
            for _ in range(FRAMES_AT_ONCE):
                now = perf_counter()
                for message in channel.receive(dict(ready), now):
                    self._take(message, now)
                if not (ready := self._poller.poll(0)):
                    return
            self._loop.call_soon(self._listen)
        except ChannelLostError as error:
            self._hang_up()
            for ended in (self._welcome, *(ended for _, ended in self._open.values())):
                _end(ended, ReplyError(str(error)))

    def _take(self, message: dict[str, Any], now: float) -> None:
        kind = message["type"]
        if call := self._open.get(message.get("id", -1)):
            reply, ended = call
            if kind == "piece":
                if message["token_ids"] or not reply.arrivals:
                    reply.arrivals.append(now)
                if "usage" in message:
                    reply.finish_reason = message["finish_reason"]
                    reply.take_usage(message["usage"])
                    _end(ended, None)
            elif kind == "error":
                _end(ended, ReplyError(f"{message['code']}: {message['message']}"))
        elif kind == "welcome":
            _end(self._welcome, None)
        elif kind == "error" and message["id"] is None:
            raise ChannelLostError(message["message"])


def _end(ended: Ending, failure: ReplyError | None) -> None:
    if not ended.done():
        ended.set_result(failure)
