"""Admission control: API keys, and the limits on requests that need no tokenizer."""

import hashlib
from collections import Counter, deque

from pydantic import BaseModel

from tokenbus_common.errors import RequestError
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.codec import encode
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import MAX_REQUEST_BYTES, InferenceRequest

# Parsing a request stalls every stream, so the limit on its size grows only with the model's context.
BASE_REQUEST_BYTES = 4 << 20
REQUEST_BYTES_PER_TOKEN = 16

MAX_OPEN_REQUEST_BYTES = 512 << 20  # of memory, for the prompts and parameters of all open requests
BYTES_PER_OBJECT = 32  # roughly what a token id or a JSON value takes in memory, beyond its packed size


class Admission:
    """Decides whether a request may be opened. Every refusal is a RequestError."""

    def __init__(self, plan: GatewayPlan) -> None:
        self.draining = False
        self.configure(plan)
        self._num_open: Counter[str] = Counter()  # by tenant
        self._num_open_bytes = 0
        # `check_together` leaves each choice's packed size here, in order, so that `admit` need not pack it again.
        self._measured_choices: deque[tuple[InferenceRequest, int]] = deque()

    def configure(self, plan: GatewayPlan) -> None:
        """Take new keys and limits. Open requests go on."""
        self._settings = plan.settings
        # A key of --api-key is a tenant by itself. Its name is a digest, so that the key never reaches the bus.
        self._tenants_by_digest = {_key_digest(key): _key_digest(key) for key in plan.settings.api_key}
        for name, tenant in plan.tenants.items():
            self._tenants_by_digest |= {_key_digest(key): name for key in tenant.keys}
        self._needs_key = bool(plan.settings.api_key or plan.tenants)

    def tenant(self, api_key: str | None) -> str:
        """The name of the key's tenant. The lookup goes by a digest, so its time says nothing about any key."""
        if not self._needs_key:
            return ""
        tenant = self._tenants_by_digest.get(_key_digest(api_key or ""))
        if tenant is None:
            raise RequestError("the API key is wrong" if api_key else "an API key is needed", "unauthorized")
        return tenant

    def check_size(self, num_bytes: int, max_total_tokens: int | None) -> None:
        """Check the size of an HTTP body or an SDK frame."""
        max_bytes = MAX_REQUEST_BYTES
        if max_total_tokens:
            max_bytes = min(max_bytes, BASE_REQUEST_BYTES + REQUEST_BYTES_PER_TOKEN * max_total_tokens)
        if num_bytes > max_bytes:
            raise RequestError(f"the request is larger than the limit of {max_bytes} bytes", "too_large")

    def check_together(self, choices: list[InferenceRequest], max_total_tokens: int | None) -> None:
        """Check the choices or inputs of one HTTP request, before any of them is opened."""
        max_open = self._settings.max_concurrent_requests
        if self._settings.max_concurrent_requests_per_key:
            max_open = min(max_open, self._settings.max_concurrent_requests_per_key)
        if len(choices) > max_open:
            raise RequestError(f"the request has {len(choices)} choices or inputs, and {max_open} may be open at once")

        # Each choice travels with a copy of its prompt, so the limit on a body holds for the sum of the choices.
        total_bytes = 0
        self._measured_choices.clear()
        for choice in choices:
            packed_size = _packed_size(choice)
            self._measured_choices.append((choice, packed_size))
            total_bytes += packed_size
            self.check_size(total_bytes, max_total_tokens)

    def admit(self, inputs: InferenceRequest, tenant: str, model: ModelInfo | None) -> int:
        """Check a request, and count it as open until `release`. Returns the bytes of memory counted for it."""
        self._check_load(tenant)
        if inputs.sampling.priority and not self._settings.allow_priority:
            raise RequestError("priority: this server was not started with --allow-priority")
        if model:
            _check_prompt_length(inputs, model)
        num_bytes = self._take_packed_size(inputs) + BYTES_PER_OBJECT * _count_objects(inputs)
        if self._num_open_bytes + num_bytes > MAX_OPEN_REQUEST_BYTES:
            cause = f"the open requests would pass the limit of {MAX_OPEN_REQUEST_BYTES} bytes together"
            raise RequestError(cause, "overloaded")
        self._num_open[tenant] += 1
        self._num_open_bytes += num_bytes
        return num_bytes

    def release(self, tenant: str, num_bytes: int) -> None:
        self._num_open[tenant] -= 1
        self._num_open_bytes -= num_bytes

    def _take_packed_size(self, inputs: InferenceRequest) -> int:
        while self._measured_choices:
            choice, packed_size = self._measured_choices.popleft()
            if choice is inputs:
                return packed_size
        return _packed_size(inputs)

    def _check_load(self, tenant: str) -> None:
        if self.draining:
            raise RequestError("the server is shutting down", "draining")
        num_open = self._num_open.total()
        if num_open >= self._settings.max_concurrent_requests:
            raise RequestError(f"{num_open} requests are open, which is the limit", "overloaded")
        num_open_with_key = self._num_open[tenant]
        max_open_with_key = self._settings.max_concurrent_requests_per_key
        if max_open_with_key and num_open_with_key >= max_open_with_key:
            raise RequestError(f"{num_open_with_key} requests are open with this key, which is the limit", "overloaded")


def _check_prompt_length(inputs: InferenceRequest, model: ModelInfo) -> None:
    """Only a prompt of token ids has a length that is known before the tokenizer has seen it."""
    if not isinstance(inputs.prompt, list) or inputs.sampling.truncate_prompt_tokens:
        return
    if len(inputs.prompt) > model.max_total_tokens:
        raise model.prompt_too_long(len(inputs.prompt))


def _packed_size(inputs: InferenceRequest) -> int:
    """Return the request's size on the bus, and refuse a request that the bus cannot carry."""
    try:
        return len(encode(inputs))
    except UnicodeEncodeError:
        raise RequestError("the request has a lone surrogate, which is no Unicode text") from None
    except (OverflowError, AttributeError):  # msgpack hands an oversized integer to the codec's hook for records
        raise RequestError("the request has an integer of more than 64 bits") from None


def _count_objects(inputs: InferenceRequest) -> int:
    """Count the token ids and the other values in a request. One packed byte can stand for a whole Python object."""
    num_objects = len(inputs.output)
    if isinstance(inputs.prompt, list):
        num_objects += len(inputs.prompt)
    level: list[object] = [inputs.chat, inputs.sampling]
    while level:
        num_objects += len(level)
        children: list[object] = []
        for value in level:
            if value is None or isinstance(value, (str, int, float)):
                continue
            if isinstance(value, list):
                children += value
            elif isinstance(value, dict):
                children += value.values()
            elif isinstance(value, BaseModel):
                children += vars(value).values()
        level = children
    return num_objects


def _key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode(errors="replace")).hexdigest()[:32]
