"""Reads the JSON body of a request. Parsing stalls every stream, so its bytes and its values are counted first."""

import asyncio
import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.validation import MAX_JSON_DEPTH

MAX_BODY_CONTAINERS = 1 << 17  # arrays and objects
MAX_BODY_STRINGS = 1 << 19  # keys too
MAX_BODY_VALUES = 1 << 21  # of any type; in a real request most are token ids
MAX_BODY_DEPTH = 2 * MAX_JSON_DEPTH  # a schema begins several levels down, and has a limit of its own
SLICE_BYTES = 1 << 20  # of a body with images, which is counted between the event loop's other work

_ALL_BUT_SYNTAX = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_DEPTH_CHANGE = {ord("["): 1, ord("]"): -1}


def check_json_counts(body: bytes) -> None:
    """Raises HTTPException if the body is past a limit. No step loops over the body in Python.

    Invalid JSON may be miscounted, but only from its first error on, which is where the parser stops.
    """
    encoding = json.detect_encoding(body)
    if not encoding.startswith("utf-8"):  # the parser also takes UTF-16 and UTF-32
        body = body.decode(encoding, errors="replace").encode()
    _check_syntax_counts(_syntax_of(body.replace(b"\\\\", b"")))


async def check_json_counts_in_slices(body: bytes) -> None:
    """The same for a large body in UTF-8."""
    syntax = bytearray()
    cut_escape = b""
    for start in range(0, len(body), SLICE_BYTES):
        text = (cut_escape + body[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        cut_escape = b"\\" if text.endswith(b"\\") else b""
        syntax += _syntax_of(text)
        await asyncio.sleep(0)
    _check_syntax_counts(bytes(syntax))


def _syntax_of(text: bytes) -> bytes:
    """The quotes, brackets and commas of a text with no escaped backslashes. Each quote begins or ends a string."""
    return text.replace(b'\\"', b"").translate(_BRACES_TO_BRACKETS, delete=_ALL_BUT_SYNTAX)


def _check_syntax_counts(syntax: bytes) -> None:
    _check_count(syntax.count(b'"') // 2, MAX_BODY_STRINGS, "strings")

    outside_strings = b"".join(syntax.split(b'"')[::2])
    num_containers = outside_strings.count(b"[")
    _check_count(num_containers, MAX_BODY_CONTAINERS, "arrays and objects")
    _check_count(outside_strings.count(b",") + 1, MAX_BODY_VALUES, "values")
    if num_containers <= MAX_BODY_DEPTH:
        return
    brackets = outside_strings.replace(b",", b"")[: 2 * num_containers]  # any more are unmatched
    depth = max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)))
    if depth > MAX_BODY_DEPTH:
        raise HTTPException(400, f"the body is nested {depth} deep; the limit is {MAX_BODY_DEPTH}")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise HTTPException(400, f"the body has {count} {what}; the limit is {limit}")


@contextmanager
def refusing_as_too_large() -> Iterator[None]:
    """FastAPI lets no other kind of error than HTTPException out of reading a body."""
    try:
        yield
    except RequestError as error:
        raise HTTPException(413, str(error)) from None


async def _parse_with_images(body: bytes) -> Any:
    """`json` would first make a text of the whole body, with up to four bytes for each of its own."""
    await check_json_counts_in_slices(body)
    try:
        return from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None


class CountedRequest(Request):
    """A request that counts its body before parsing it."""

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            buffer = bytearray()
            try:
                async for chunk in self.stream():
                    buffer += chunk
                self._body = bytes(buffer)
            finally:
                buffer.clear()  # after an error, the traceback would keep it until the next garbage collection
        return self._body

    async def json(self) -> Any:
        body = await self.body()
        size_limit = self.scope["size_limit"]
        if len(body) <= size_limit.max_text_bytes:
            check_json_counts(body)
            return json.loads(body)
        parsed = await _parse_with_images(body)
        with refusing_as_too_large():
            size_limit.check_parsed(len(body), parsed)
        return parsed
