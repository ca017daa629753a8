"""What the two clients share: their settings, and the wording of a call's request."""

import math
import re
import secrets
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgpack

from tokenbus.channel import Keys
from tokenbus.dispatcher import Call, Dispatcher, Event
from tokenbus.errors import InvalidRequestError

MAX_REQUEST_BYTES = 15 << 20  # the gateway's limit, less room for the tokens of a reply that is continued
CHAT_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Request = dict[str, Any]


def request_for(given: Prompt | Messages, fields: dict[str, Any], chat: bool, task: str = "generate") -> Request:
    """`timeout` and `traceparent` stay in it until it becomes a call."""
    sampling = dict(fields)
    request = {name: sampling.pop(name, None) for name in ("timeout", "traceparent", "add_special_tokens", "model")}
    if sampling.get("seed") is None:  # another gateway must be able to go on with the same text
        sampling["seed"] = secrets.randbits(63)
    if chat:
        request["chat"] = {"messages": given, **{name: sampling.pop(name, None) for name in CHAT_FIELDS}}
    return {**request, "task": task, "prompt": None if chat else given, "sampling": sampling}


def requests_for(
    inputs: Sequence[Prompt | Messages], n: int, fields: dict[str, Any], task: str = "generate"
) -> list[Request]:
    """The choices of each input, whose seeds count up from the given one as they do over HTTP."""
    if isinstance(inputs, str):
        raise InvalidRequestError("give a list of inputs, not one string")
    first = fields.get("seed")
    seeds = [first if first is None or not choice else (first + choice) % 2**64 for choice in range(n)]
    return [request_for(given, {**fields, "seed": seed}, is_chat(given), task) for given in inputs for seed in seeds]


def is_chat(given: Prompt | Messages) -> bool:
    return bool(given) and isinstance(given[0], Mapping)


class Connection:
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
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses or not all(
            re.fullmatch(r"tcp://(\w[\w.-]*|\[[\w:.%]+\]):\d{1,5}", each) for each in addresses
        ):
            raise ValueError(f"an address must look like tcp://127.0.0.1:5555, not {address!r}")
        key = None if server_key is None else server_key.strip().encode()
        if key is not None and len(key) != 40:
            raise ValueError("server_key must be the 40 characters in sdk.pub")
        self._connect_timeout = connect_timeout
        self._dispatcher = Dispatcher(addresses, Keys(key, api_key), reconnect_timeout)
        weakref.finalize(self, self._dispatcher.close)

    def _call(self, request: Request, deliver: Callable[[Event], None]) -> Call:
        try:
            packed = msgpack.packb(request)
            request = msgpack.unpackb(packed, strict_map_key=False)  # a copy that the caller cannot change
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequestError(f"the request cannot be sent: {error}") from None
        if len(packed) > MAX_REQUEST_BYTES:
            raise InvalidRequestError(f"the request has {len(packed)} bytes; the limit is {MAX_REQUEST_BYTES}")
        now, timeout, traceparent = time.monotonic(), request.pop("timeout"), request.pop("traceparent")
        deadline = math.inf if timeout is None else now + timeout
        call = Call(request, traceparent, deliver, deadline, now + self._connect_timeout)
        self._dispatcher.submit(call)
        return call
