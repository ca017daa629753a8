"""The clients, blocking and asynchronous."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any, Self

from tokenbus.connection import Connection, Messages, Prompt, Request, request_for, requests_for
from tokenbus.piece import Piece, join
from tokenbus.streams import AsyncStream, Stream


class Client(Connection):
    """Safe to share between threads.

    `fields` are the sampling fields of the HTTP routes, a chat's tools and template arguments, `model` to pick an
    adapter, `traceparent`, and `timeout`: the seconds that the whole reply may take.
    """

    def generate(self, prompt: Prompt, **fields: Any) -> Piece:
        return self._gather([request_for(prompt, fields, chat=False)])[0]

    def chat(self, messages: Messages, **fields: Any) -> Piece:
        return self._gather([request_for(messages, fields, chat=True)])[0]

    def stream(self, prompt: Prompt, **fields: Any) -> Stream:
        return Stream(self, request_for(prompt, fields, chat=False))

    def stream_chat(self, messages: Messages, **fields: Any) -> Stream:
        return Stream(self, request_for(messages, fields, chat=True))

    def batch(self, inputs: Sequence[Prompt | Messages], n: int = 1, **fields: Any) -> list[Piece]:
        """`n` replies to each prompt or chat, in order."""
        return self._gather(requests_for(inputs, n, fields))

    def embed(self, inputs: Sequence[Prompt], **fields: Any) -> list[list[float]]:
        return [reply.vector for reply in self._gather(requests_for(inputs, 1, fields, "embed"))]

    def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        return self._gather(requests_for([text], 1, fields, "tokenize"))[0].token_ids

    def detokenize(self, tokens: Sequence[int], **fields: Any) -> str:
        return self._gather(requests_for([tokens], 1, fields, "detokenize"))[0].text

    def close(self) -> None:
        """Open calls are cancelled, and raise."""
        self._dispatcher.close()

    def _gather(self, requests: list[Request]) -> list[Piece]:
        with ExitStack() as stack:
            streams = [stack.enter_context(Stream(self, request)) for request in requests]
            return [join(list(stream)) for stream in streams]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(Connection):
    """Client's twin for asyncio. Cancelling a task cancels its requests."""

    async def generate(self, prompt: Prompt, **fields: Any) -> Piece:
        return (await self._gather([request_for(prompt, fields, chat=False)]))[0]

    async def chat(self, messages: Messages, **fields: Any) -> Piece:
        return (await self._gather([request_for(messages, fields, chat=True)]))[0]

    def stream(self, prompt: Prompt, **fields: Any) -> AsyncStream:
        return AsyncStream(self, request_for(prompt, fields, chat=False))

    def stream_chat(self, messages: Messages, **fields: Any) -> AsyncStream:
        return AsyncStream(self, request_for(messages, fields, chat=True))

    async def batch(self, inputs: Sequence[Prompt | Messages], n: int = 1, **fields: Any) -> list[Piece]:
        return await self._gather(requests_for(inputs, n, fields))

    async def embed(self, inputs: Sequence[Prompt], **fields: Any) -> list[list[float]]:
        return [reply.vector for reply in await self._gather(requests_for(inputs, 1, fields, "embed"))]

    async def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        return (await self._gather(requests_for([text], 1, fields, "tokenize")))[0].token_ids

    async def detokenize(self, tokens: Sequence[int], **fields: Any) -> str:
        return (await self._gather(requests_for([tokens], 1, fields, "detokenize")))[0].text

    async def close(self) -> None:
        await asyncio.to_thread(self._dispatcher.close)

    async def _gather(self, requests: list[Request]) -> list[Piece]:
        async with AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(AsyncStream(self, request)) for request in requests]
            return [join([piece async for piece in stream]) for stream in streams]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
