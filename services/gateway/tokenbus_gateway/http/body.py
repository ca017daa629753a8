"""Reads the JSON body of a request. Parsing stalls every stream, so its bytes and its values are counted first."""

import json
from itertools import accumulate
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

from tokenbus_common.protocol.validation import MAX_JSON_DEPTH

MAX_BODY_CONTAINERS = 1 << 17  # arrays and objects
MAX_BODY_STRINGS = 1 << 19  # keys too
MAX_BODY_VALUES = 1 << 21  # of any type; in a real request most are token ids
MAX_BODY_DEPTH = 2 * MAX_JSON_DEPTH  # a schema begins several levels down, and has a limit of its own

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
    # Once the escaped backslashes and quotes are gone, each quote begins or ends a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    syntax = unescaped.translate(_BRACES_TO_BRACKETS, delete=_ALL_BUT_SYNTAX)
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
        check_json_counts(body)
        return json.loads(body)
