"""The clients, blocking and asynchronous."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Self

from tokenbus.connection import BaseClient, Messages, Prompt, Request, request_for, requests_for
from tokenbus.piece import Piece, join_pieces
from tokenbus.streams import AsyncStream, Stream


class Client(BaseClient):
    """A blocking client, which is safe to share between threads.

    `fields` are the sampling fields of the HTTP routes, a chat's tools and template arguments, `model` to pick an
    adapter, `traceparent`, and `timeout`: the seconds that the whole reply may take.
    """

    def generate(self, prompt: Prompt, **fields: Any) -> Piece:
        """Return the whole continuation of a text or of token ids."""
        (reply,) = self._gather([request_for(prompt, fields, chat=False)])
        return reply

    def chat(self, messages: Messages, **fields: Any) -> Piece:
        """Return the assistant's whole reply to the messages."""
        (reply,) = self._gather([request_for(messages, fields, chat=True)])
        return reply

    def stream(self, prompt: Prompt, **fields: Any) -> Stream:
        """Like `generate`, but piece by piece."""
        return Stream(self, request_for(prompt, fields, chat=False))

    def stream_chat(self, messages: Messages, **fields: Any) -> Stream:
        """Like `chat`, but piece by piece."""
        return Stream(self, request_for(messages, fields, chat=True))

    def batch(self, inputs: Sequence[Prompt | Messages], n: int = 1, **fields: Any) -> list[Piece]:
        """Return `n` whole replies to each prompt or chat, in order."""
        return self._gather(requests_for(inputs, fields, n=n))

    def embed(self, inputs: Sequence[Prompt], **fields: Any) -> list[list[float]]:
        """Return the embedding of each input, in order."""
        replies = self._gather(requests_for(inputs, fields, task="embed"))
        return [reply.vector for reply in replies]

    def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        (reply,) = self._gather(requests_for([text], fields, task="tokenize"))
        return reply.token_ids

    def detokenize(self, tokens: Sequence[int], **fields: Any) -> str:
        (reply,) = self._gather(requests_for([tokens], fields, task="detokenize"))
        return reply.text

    def close(self) -> None:
        """Cancel the open calls, which then raise TokenbusError."""
        self._close()

    def _gather(self, requests: list[Request]) -> list[Piece]:
        """Run the requests concurrently. An error in one cancels the others."""
        with ExitStack() as stack:
            streams = [stack.enter_context(Stream(self, request)) for request in requests]
            return [join_pieces(list(stream)) for stream in streams]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """The calls of `Client`, for asyncio. Cancelling a task cancels its requests."""

    async def generate(self, prompt: Prompt, **fields: Any) -> Piece:
        (reply,) = await self._gather([request_for(prompt, fields, chat=False)])
        return reply

    async def chat(self, messages: Messages, **fields: Any) -> Piece:
        (reply,) = await self._gather([request_for(messages, fields, chat=True)])
        return reply

    def stream(self, prompt: Prompt, **fields: Any) -> AsyncStream:
        return AsyncStream(self, request_for(prompt, fields, chat=False))

    def stream_chat(self, messages: Messages, **fields: Any) -> AsyncStream:
        return AsyncStream(self, request_for(messages, fields, chat=True))

    async def batch(self, inputs: Sequence[Prompt | Messages], n: int = 1, **fields: Any) -> list[Piece]:
        return await self._gather(requests_for(inputs, fields, n=n))

    async def embed(self, inputs: Sequence[Prompt], **fields: Any) -> list[list[float]]:
        replies = await self._gather(requests_for(inputs, fields, task="embed"))
        return [reply.vector for reply in replies]

    async def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        (reply,) = await self._gather(requests_for([text], fields, task="tokenize"))
        return reply.token_ids

    async def detokenize(self, tokens: Sequence[int], **fields: Any) -> str:
        (reply,) = await self._gather(requests_for([tokens], fields, task="detokenize"))
        return reply.text

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def _gather(self, requests: list[Request]) -> list[Piece]:
        async with AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(AsyncStream(self, request)) for request in requests]
            replies = []
            for stream in streams:
                pieces = [piece async for piece in stream]
                replies.append(join_pieces(pieces))
            return replies

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
