"""Streamed requests to an OpenAI-compatible server."""

from time import perf_counter
from typing import Any

from pydantic_core import from_json, to_json

from tokenbus_cli.bench.clients.http import HttpEndpoint, HttpStatusError
from tokenbus_cli.bench.clients.interface import Reply, ReplyError, Server
from tokenbus_cli.bench.load import Job
from tokenbus_cli.bench.wording import Wording

MAX_BUFFERED_BYTES = 16 << 20  # of one event, or of the list of models
MALFORMED_JSON_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


class OpenAIClient:
    def __init__(self, server: Server, wording: Wording) -> None:
        self.model = server.model
        self._endpoint = HttpEndpoint(server.url, server.api_key)
        self._wording = wording

    async def connect(self) -> None:
        listing = bytearray()

        def on_body(part: bytes) -> None:
            listing.extend(part)
            _check_size(listing)

        try:
            await self._endpoint.request("models", None, on_body)
            if not self.model:
                self.model = str(from_json(listing)["data"][0]["id"])
        except HttpStatusError as error:
            if not self.model:
                raise ReplyError(f"it does not list its models, and no --model is given: {error}") from None
        except MALFORMED_JSON_ERRORS:
            raise ReplyError("it lists no model; check the address, or give --model") from None

    async def generate(self, job: Job) -> Reply:
        is_chat = self._wording.prompts == "chat"
        route = "chat/completions" if is_chat else "completions"
        prompt_field = "messages" if is_chat else "prompt"
        fields = self._wording.sampling(job, stream=True, stream_options={"include_usage": True})
        body = to_json({"model": self.model, prompt_field: self._wording.prompt(job), **fields})
        parser = _EventParser()
        await self._endpoint.request(route, body, parser.feed)
        reply = parser.reply
        if not reply.finish_reason:
            raise ReplyError("the stream broke off" if reply.arrival_times else "the answer is no stream of tokens")
        return reply

    def close(self) -> None:
        """No connection outlives its request."""


class _EventParser:
    """Reads server-sent events into a Reply."""

    def __init__(self) -> None:
        self.reply = Reply()
        self._partial_line = b""

    def feed(self, part: bytes) -> None:
        now = perf_counter()
        *lines, self._partial_line = (self._partial_line + part).split(b"\n")
        _check_size(self._partial_line)
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            data = line.removeprefix(b"data:").strip()
            if data in (b"[DONE]", b""):
                continue
            try:
                self._add_event(from_json(data), now)
            except MALFORMED_JSON_ERRORS:
                raise ReplyError("an event is not in the OpenAI format") from None

    def _add_event(self, event: dict[str, Any], now: float) -> None:
        reply = self.reply
        if error := event.get("error"):
            message = error.get("message") if isinstance(error, dict) else error
            raise ReplyError(f"error in the stream: {message}")
        if choices := event.get("choices"):
            choice = choices[0]
            reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
            if self._carries_a_token(choice):
                reply.arrival_times.append(now)
        if usage := event.get("usage"):
            reply.set_usage(usage)

    def _carries_a_token(self, choice: dict[str, Any]) -> bool:
        """A token may have no text, but neither has the event that only opens a chat or only closes a reply."""
        delta = choice.get("delta") or {}
        if choice.get("text") or any(value for name, value in delta.items() if name != "role"):
            return True
        if choice.get("finish_reason"):
            return not self.reply.arrival_times
        return not delta.get("role")


def _check_size(buffered: bytes | bytearray) -> None:
    if len(buffered) > MAX_BUFFERED_BYTES:
        raise ReplyError(f"a part of the answer is over the limit of {MAX_BUFFERED_BYTES} bytes")
