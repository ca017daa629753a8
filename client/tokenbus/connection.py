"""What the blocking and the asynchronous client share: their settings, and how a call's arguments become requests."""

import math
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgpack

from tokenbus.addresses import parse_addresses
from tokenbus.channel import Keys
from tokenbus.dispatcher import Dispatcher
from tokenbus.errors import InvalidRequestError
from tokenbus.router import Call, Event

MAX_REQUEST_BYTES = 15 << 20  # the gateway's limit, less a margin for the tokens of a reply that is continued
SERVER_KEY_LENGTH = 40

# Every keyword argument of a call that is not listed here is a sampling field.
REQUEST_FIELDS = ("timeout", "traceparent", "add_special_tokens", "model")
CHAT_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Request = dict[str, Any]


def request_for(prompt: Prompt | Messages, fields: dict[str, Any], chat: bool, task: str = "generate") -> Request:
    """Build a request of the SDK protocol. It also holds `timeout` and `traceparent` until it is submitted."""
    sampling = dict(fields)
    request = {name: sampling.pop(name, None) for name in REQUEST_FIELDS}
    if sampling.get("seed") is None:
        # The client draws the seed, so that another gateway can continue with the same text.
        sampling["seed"] = secrets.randbits(63)
    if chat:
        chat_fields = {name: sampling.pop(name, None) for name in CHAT_FIELDS}
        request["chat"] = {"messages": prompt, **chat_fields}
    return {**request, "task": task, "prompt": None if chat else prompt, "sampling": sampling}


def requests_for(
    inputs: Sequence[Prompt | Messages], fields: dict[str, Any], *, n: int = 1, task: str = "generate"
) -> list[Request]:
    """Build `n` requests for each input. Their seeds count up from the given seed, as they do over HTTP."""
    if isinstance(inputs, str):
        raise InvalidRequestError("give a list of inputs, not one string")
    requests = []
    for prompt in inputs:
        for choice in range(n):
            seed = fields.get("seed")
            if seed is not None and choice > 0:
                seed = (seed + choice) % 2**64
            requests.append(request_for(prompt, {**fields, "seed": seed}, chat=_is_chat(prompt), task=task))
    return requests


def _is_chat(prompt: Prompt | Messages) -> bool:
    return bool(prompt) and isinstance(prompt[0], Mapping)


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
        addresses = parse_addresses(address)
        keys = Keys(server=_parse_server_key(server_key), api=api_key)
        self._connect_timeout = connect_timeout
        self._dispatcher = Dispatcher(addresses, keys, reconnect_timeout)
        weakref.finalize(self, self._dispatcher.close)

    def _submit(self, request: Request, deliver: Callable[[Event], None]) -> Call:
        request = _checked_copy(request)
        timeout = request.pop("timeout")
        traceparent = request.pop("traceparent")
        now = time.monotonic()
        call = Call(
            request=request,
            traceparent=traceparent,
            deliver=deliver,
            deadline=math.inf if timeout is None else now + timeout,
            connect_deadline=now + self._connect_timeout,
        )
        self._dispatcher.submit(call)
        return call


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
    if len(packed) > MAX_REQUEST_BYTES:
        raise InvalidRequestError(f"the request has {len(packed)} bytes; the limit is {MAX_REQUEST_BYTES}")
    return copy
