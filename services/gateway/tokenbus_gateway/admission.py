"""Admission control: API keys, and the limits on requests that need no tokenizer."""

import hashlib
import hmac
from collections import Counter

from tokenbus_common.errors import RequestError
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.codec import encode
from tokenbus_common.protocol.request import MAX_REQUEST_BYTES, InferenceRequest
from tokenbus_common.settings import GatewaySettings

# Parsing a request stalls every stream, so the limit on its size grows only with the model's context.
BASE_REQUEST_BYTES = 4 << 20
REQUEST_BYTES_PER_TOKEN = 16


class Admission:
    """Decides whether a request may be opened. Every refusal is a RequestError."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.draining = False
        self._settings = settings
        self._tenants = [_key_digest(key) for key in settings.api_key]
        self._num_open: Counter[str] = Counter()  # by tenant

    def tenant(self, api_key: str | None) -> str:
        """Return the key's tenant, which is a digest so that the key itself never reaches the bus."""
        if not self._tenants:
            return ""
        digest = _key_digest(api_key or "")
        # Every key is compared, so that the time taken says nothing about which key matched.
        matches = [hmac.compare_digest(digest, tenant) for tenant in self._tenants]
        if not any(matches):
            raise RequestError("the API key is wrong" if api_key else "an API key is needed", "unauthorized")
        return digest

    def check_size(self, num_bytes: int, model: ModelInfo | None) -> None:
        """Check the size of an HTTP body or an SDK frame."""
        max_bytes = MAX_REQUEST_BYTES
        if model:
            max_bytes = min(max_bytes, BASE_REQUEST_BYTES + REQUEST_BYTES_PER_TOKEN * model.max_total_tokens)
        if num_bytes > max_bytes:
            raise RequestError(f"the request is larger than the limit of {max_bytes} bytes", "too_large")

    def check_together(self, choices: list[InferenceRequest], model: ModelInfo | None) -> None:
        """Check the choices or inputs of one HTTP request, before any of them is opened."""
        max_open = self._settings.max_concurrent_requests
        if self._settings.max_concurrent_requests_per_key:
            max_open = min(max_open, self._settings.max_concurrent_requests_per_key)
        if len(choices) > max_open:
            raise RequestError(f"the request has {len(choices)} choices or inputs, and {max_open} may be open at once")

        # Each choice travels with a copy of its prompt, so the limit on a body holds for the sum of the choices.
        total_bytes = 0
        for choice in choices:
            total_bytes += _packed_size(choice)
            self.check_size(total_bytes, model)

    def admit(self, inputs: InferenceRequest, tenant: str, model: ModelInfo | None) -> None:
        """Check a request, and count it as open until `release`."""
        self._check_load(tenant)
        if inputs.sampling.priority and not self._settings.allow_priority:
            raise RequestError("priority: this server was not started with --allow-priority")
        if model:
            _check_prompt_length(inputs, model)
        _packed_size(inputs)
        if model:
            model.adapter_named(inputs.model)  # raises for an unknown name
        self._num_open[tenant] += 1

    def release(self, tenant: str) -> None:
        self._num_open[tenant] -= 1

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
        raise RequestError(f"the prompt has {len(inputs.prompt)} tokens; the context has {model.max_total_tokens}")


def _packed_size(inputs: InferenceRequest) -> int:
    """Return the request's size on the bus, and refuse a request that the bus cannot carry."""
    try:
        return len(encode(inputs))
    except UnicodeEncodeError:
        raise RequestError("the request has a lone surrogate, which is no Unicode text") from None
    except (OverflowError, AttributeError):  # msgpack hands an oversized integer to the codec's hook for records
        raise RequestError("the request has an integer of more than 64 bits") from None


def _key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode(errors="replace")).hexdigest()[:32]
