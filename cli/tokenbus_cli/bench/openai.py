"""Streamed requests to an OpenAI-compatible server."""

from time import perf_counter
from typing import Any

from pydantic_core import from_json, to_json

from tokenbus_cli.bench.exchange import Origin, RefusedError
from tokenbus_cli.bench.interface import Reply, ReplyError, Server
from tokenbus_cli.bench.load import Job
from tokenbus_cli.bench.wording import Wording

MAX_HELD_BYTES = 16 << 20  # of one event, or of the list of models
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class OpenAICaller:
    def __init__(self, server: Server, wording: Wording) -> None:
        self.model, self._origin, self._wording = server.model, Origin(server.url, server.api_key), wording

    async def greet(self) -> None:
        listing = bytearray()

        def read(part: bytes) -> None:
            listing.extend(part)
            _check_size(listing)

        try:
            await self._origin.exchange("models", None, read)
            self.model = self.model or str(from_json(listing)["data"][0]["id"])
        except RefusedError as error:
            if not self.model:
                raise ReplyError(f"it does not list its models, and no --model is given: {error}") from None
        except MALFORMED:
            raise ReplyError("it lists no model; check the address, or give --model") from None

    async def ask(self, job: Job) -> Reply:
        route, name = ("chat/completions", "messages") if self._wording.prompts == "chat" else ("completions", "prompt")
        fields = self._wording.sampling(job, stream=True, stream_options={"include_usage": True})
        body, events = to_json({"model": self.model, name: self._wording.prompt(job), **fields}), _Events()
        await self._origin.exchange(route, body, events.read)
        if not events.reply.finish_reason:
            raise ReplyError("the stream broke off" if events.reply.arrivals else "the answer is no stream of tokens")
        return events.reply

    def close(self) -> None:
        """No connection outlives its request."""


class _Events:
    def __init__(self) -> None:
        self.reply, self._rest = Reply(), b""

    def read(self, part: bytes) -> None:
        now = perf_counter()
        *lines, self._rest = (self._rest + part).split(b"\n")
        _check_size(self._rest)
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"[DONE]", b""):
                try:
                    self._take(from_json(data), now)
                except MALFORMED:
                    raise ReplyError("an event is not in the OpenAI format") from None

    def _take(self, event: dict[str, Any], now: float) -> None:
        reply = self.reply
        if error := event.get("error"):
            raise ReplyError(f"error in the stream: {error.get('message') if isinstance(error, dict) else error}")
        if choices := event.get("choices"):
            choice = choices[0]
            finish_reason, delta = choice.get("finish_reason"), choice.get("delta") or {}
            reply.finish_reason = finish_reason or reply.finish_reason
            # A token may have no text, but neither has the event that opens a chat or that only closes a reply.
            framing = reply.arrivals if finish_reason else delta.get("role")
            if not framing or choice.get("text") or any(value for name, value in delta.items() if name != "role"):
                reply.arrivals.append(now)
        if usage := event.get("usage"):
            reply.take_usage(usage)


def _check_size(held: bytes | bytearray) -> None:
    if len(held) > MAX_HELD_BYTES:
        raise ReplyError(f"a part of the answer is over the limit of {MAX_HELD_BYTES} bytes")
