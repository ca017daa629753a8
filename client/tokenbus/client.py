"""The clients, blocking and asynchronous."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self, cast, overload

from tokenbus.batch import DEFAULT_MAX_CONCURRENCY, Batch
from tokenbus.connection import BaseClient, Messages, Prompt, Request, is_chat, request_for
from tokenbus.errors import TokenbusError
from tokenbus.piece import Piece, join_pieces
from tokenbus.ranking import Ranked, check_top_n, rank
from tokenbus.streams import AsyncStream, Stream


class Client(BaseClient):
    """A blocking client, which is safe to share between threads.

    `fields` are the sampling fields of the HTTP routes, a chat's tools and template arguments, `model` to pick an
    adapter, `traceparent`, and `timeout`: the seconds that the whole reply may take.
    """

    def generate(self, prompt: Prompt, **fields: Any) -> Piece:
        """Return the whole continuation of a text or of token ids."""
        return self._whole_reply(request_for(prompt, fields, chat=False))

    def chat(self, messages: Messages, **fields: Any) -> Piece:
        """Return the assistant's whole reply to the messages."""
        return self._whole_reply(request_for(messages, fields, chat=True))

    def stream(self, prompt: Prompt, **fields: Any) -> Stream:
        """Like `generate`, but piece by piece."""
        return Stream(self, request_for(prompt, fields, chat=False))

    def stream_chat(self, messages: Messages, **fields: Any) -> Stream:
        """Like `chat`, but piece by piece."""
        return Stream(self, request_for(messages, fields, chat=True))

    @overload
    def batch(
        self,
        inputs: Iterable[Prompt | Messages],
        n: int = 1,
        *,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        return_exceptions: Literal[False] = False,
        **fields: Any,
    ) -> list[Piece]: ...

    @overload
    def batch(
        self,
        inputs: Iterable[Prompt | Messages],
        n: int = 1,
        *,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        return_exceptions: bool,
        **fields: Any,
    ) -> list[Piece | TokenbusError]: ...

    def batch(
        self,
        inputs: Iterable[Prompt | Messages],
        n: int = 1,
        *,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Sequence[Piece | TokenbusError]:
        """Return `n` whole replies to each prompt or chat, in order. It waits while the server is full.

        Args:
            max_concurrency: The most requests that are open at once.
            return_exceptions: Put an error in the place of its reply. By default the first error is raised, and
                cancels the other requests. Either way, its `index` is that of its input.
        """
        batch = Batch(self, inputs, fields, n=n, max_concurrency=max_concurrency, return_exceptions=return_exceptions)
        return batch.run()

    def embed(self, inputs: Iterable[Prompt], **fields: Any) -> list[list[float]]:
        """Return the embedding of each input, in order. `prompt_name` picks one of the model's prompts."""
        replies = Batch(self, inputs, fields, task="embed").run()
        return [reply.vector for reply in cast(list[Piece], replies)]

    def rerank(self, query: str, documents: Iterable[str], top_n: int | None = None, **fields: Any) -> list[Ranked]:
        """Return the documents' indices and scores, the most relevant first: all of them, or the first `top_n`."""
        check_top_n(top_n)
        replies = Batch(self, documents, {**fields, "query": query}, task="rerank").run()
        return rank(cast(list[Piece], replies), top_n)

    def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        reply = self._whole_reply(request_for(text, fields, chat=is_chat(text), task="tokenize"))
        return reply.token_ids

    def detokenize(self, tokens: Sequence[int], **fields: Any) -> str:
        reply = self._whole_reply(request_for(tokens, fields, chat=False, task="detokenize"))
        return reply.text

    def close(self) -> None:
        """Cancel the open calls, which then raise TokenbusError."""
        self._close()

    def _whole_reply(self, request: Request) -> Piece:
        with Stream(self, request) as stream:
            return join_pieces(list(stream))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """The calls of `Client`, for asyncio. Cancelling a task cancels its requests."""

    async def generate(self, prompt: Prompt, **fields: Any) -> Piece:
        return await self._whole_reply(request_for(prompt, fields, chat=False))

    async def chat(self, messages: Messages, **fields: Any) -> Piece:
        return await self._whole_reply(request_for(messages, fields, chat=True))

    def stream(self, prompt: Prompt, **fields: Any) -> AsyncStream:
        return AsyncStream(self, request_for(prompt, fields, chat=False))

    def stream_chat(self, messages: Messages, **fields: Any) -> AsyncStream:
        return AsyncStream(self, request_for(messages, fields, chat=True))

    @overload
    async def batch(
        self,
        inputs: Iterable[Prompt | Messages],
        n: int = 1,
        *,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        return_exceptions: Literal[False] = False,
        **fields: Any,
    ) -> list[Piece]: ...

    @overload
    async def batch(
        self,
        inputs: Iterable[Prompt | Messages],
        n: int = 1,
        *,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        return_exceptions: bool,
        **fields: Any,
    ) -> list[Piece | TokenbusError]: ...

    async def batch(
        self,
        inputs: Iterable[Prompt | Messages],
        n: int = 1,
        *,
        max_concurrency: int = DEFAULT_MAX_CONCURRENCY,
        return_exceptions: bool = False,
        **fields: Any,
    ) -> Sequence[Piece | TokenbusError]:
        batch = Batch(self, inputs, fields, n=n, max_concurrency=max_concurrency, return_exceptions=return_exceptions)
        return await batch.run_async()

    async def embed(self, inputs: Iterable[Prompt], **fields: Any) -> list[list[float]]:
        replies = await Batch(self, inputs, fields, task="embed").run_async()
        return [reply.vector for reply in cast(list[Piece], replies)]

    async def rerank(
        self, query: str, documents: Iterable[str], top_n: int | None = None, **fields: Any
    ) -> list[Ranked]:
        check_top_n(top_n)
        replies = await Batch(self, documents, {**fields, "query": query}, task="rerank").run_async()
        return rank(cast(list[Piece], replies), top_n)

    async def tokenize(self, text: str | Messages, **fields: Any) -> list[int]:
        reply = await self._whole_reply(request_for(text, fields, chat=is_chat(text), task="tokenize"))
        return reply.token_ids

    async def detokenize(self, tokens: Sequence[int], **fields: Any) -> str:
        reply = await self._whole_reply(request_for(tokens, fields, chat=False, task="detokenize"))
        return reply.text

    async def close(self) -> None:
        await asyncio.to_thread(self._close)

    async def _whole_reply(self, request: Request) -> Piece:
        async with AsyncStream(self, request) as stream:
            return join_pieces([piece async for piece in stream])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
