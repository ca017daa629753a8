"""What the blocking and the asynchronous client share: their settings, and how a call's arguments become requests."""

import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgpack

from tokenbus.addresses import parse_addresses
from tokenbus.channel import Keys
from tokenbus.dispatcher import Dispatcher
from tokenbus.errors import InvalidRequestError, TokenbusError
from tokenbus.images import MAX_EMBEDDED_IMAGE_CHARS, count_image_chars
from tokenbus.router import Call, Event

MAX_REQUEST_BYTES = 15 << 20  # the gateway's limit, less a margin for the tokens of a reply that is continued
SERVER_KEY_LENGTH = 40

# Every keyword argument of a call that is not listed here is a sampling field.
REQUEST_FIELDS = ("timeout", "traceparent", "add_special_tokens", "model")
# These are sent only when they are given, since a gateway refuses a field that is newer than itself.
RETRIEVAL_FIELDS = ("dimensions", "prompt_name", "max_document_tokens")
CHAT_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Request = dict[str, Any]


def request_for(prompt: Prompt | Messages, fields: dict[str, Any], chat: bool, task: str = "generate") -> Request:
    """Build a request of the SDK protocol. It also holds `timeout` and `traceparent` until it is submitted."""
    sampling = dict(fields)
    request = {name: sampling.pop(name, None) for name in REQUEST_FIELDS}
    for name in RETRIEVAL_FIELDS:
        value = sampling.pop(name, None)
        if value is not None:
            request[name] = value
    if sampling.get("seed") is None:
        # The client draws the seed, so that another gateway can continue with the same text.
        sampling["seed"] = secrets.randbits(63)
    if chat:
        chat_fields = {name: sampling.pop(name, None) for name in CHAT_FIELDS}
        request["chat"] = {"messages": prompt, **chat_fields}
    if task == "rerank":
        request["query"] = sampling.pop("query")
    return {**request, "task": task, "prompt": None if chat else prompt, "sampling": sampling}


def requests_for(prompt: Prompt | Messages, fields: dict[str, Any], *, n: int, task: str) -> list[Request]:
    """Build `n` requests for one input. Their seeds count up from the given seed, as they do over HTTP."""
    requests = []
    for choice in range(n):
        seed = fields.get("seed")
        if seed is not None and choice > 0:
            seed = (seed + choice) % 2**64
        requests.append(request_for(prompt, {**fields, "seed": seed}, chat=is_chat(prompt), task=task))
    return requests


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str] = "tcp://127.0.0.1:5555",
        *,
        api_key: str | None = None,
        server_key: str | None = None,
        connect_timeout: float = 3.0,
        reconnect_timeout: float = 60.0,
    ) -> None:
        """Connects on first use.

        Args:
            address: A gateway, or several to fail over between, in the order of preference.
            api_key: One of the server's --api-key values, where it has any.
            server_key: The text of sdk.pub, where the gateways have an --sdk-key.
            connect_timeout: Seconds for which a new call looks for a gateway.
            reconnect_timeout: Seconds for which a call that has lost its gateway looks for another.
        """
        self._addresses = parse_addresses(address)
        self._keys = Keys(server=_parse_server_key(server_key), api=api_key)
        self._connect_timeout = connect_timeout
        self._reconnect_timeout = reconnect_timeout
        self._lock = threading.RLock()
        self._dispatcher: Dispatcher | None = None  # started by the first call in each process
        self._is_closed = False
        _live_clients.add(self)

    def _submit(
        self, request: Request, deliver: Callable[[Event], None], *, is_under_way: bool = False
    ) -> tuple[Dispatcher, Call]:
        """A request of a batch that `is_under_way` looks for a gateway for as long as one that has lost its own."""
        request = _checked_copy(request)
        timeout = request.pop("timeout")
        traceparent = request.pop("traceparent")
        now = time.monotonic()
        call = Call(
            request=request,
            traceparent=traceparent,
            deliver=deliver,
            deadline=math.inf if timeout is None else now + timeout,
            connect_deadline=now + (self._reconnect_timeout if is_under_way else self._connect_timeout),
        )
        dispatcher = self._start_dispatcher()
        dispatcher.submit(call)
        return dispatcher, call

    def _start_dispatcher(self) -> Dispatcher:
        """Return this process's dispatcher, which is started if there is none yet."""
        with self._lock:
            if self._is_closed:
                raise TokenbusError("the client is closed")
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(self._addresses, self._keys, self._reconnect_timeout)
                weakref.finalize(self, self._dispatcher.close)
            return self._dispatcher

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._dispatcher:
            self._dispatcher.close()

    def _reset_after_fork(self) -> None:
        self._lock = threading.RLock()  # A thread of the parent may have held the old lock.
        if self._dispatcher:
            self._dispatcher.is_inherited = True
            self._dispatcher = None


_live_clients: weakref.WeakSet[BaseClient] = weakref.WeakSet()


def _reset_clients_after_fork() -> None:
    for client in _live_clients:
        client._reset_after_fork()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_reset_clients_after_fork)


def _parse_server_key(server_key: str | None) -> bytes | None:
    if server_key is None:
        return None
    key = server_key.strip().encode()
    if len(key) != SERVER_KEY_LENGTH:
        raise ValueError(f"server_key must be the {SERVER_KEY_LENGTH} characters in sdk.pub")
    return key


def _checked_copy(request: Request) -> Request:
    """Return a copy that the caller cannot change, and that is known to fit a frame."""
    try:
        packed = msgpack.packb(request)
        copy: Request = msgpack.unpackb(packed, strict_map_key=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError(f"the request cannot be sent: {error}") from None
    num_image_chars = count_image_chars(copy["chat"]["messages"]) if "chat" in copy else 0
    if num_image_chars > MAX_EMBEDDED_IMAGE_CHARS:
        cause = f"the request's image URLs have {num_image_chars} bytes; the limit is {MAX_EMBEDDED_IMAGE_CHARS}"
        raise InvalidRequestError(cause)
    num_text_bytes = len(packed) - num_image_chars
    if num_text_bytes > MAX_REQUEST_BYTES:
        raise InvalidRequestError(f"the request has {num_text_bytes} bytes; the limit is {MAX_REQUEST_BYTES}")
    return copy
