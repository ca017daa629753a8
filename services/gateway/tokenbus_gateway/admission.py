"""Who may ask, and for how much: keys, and the limits that need no tokenizer."""

import hashlib
import hmac
import math
from collections import Counter
from itertools import accumulate

from tokenbus_common.errors import RequestError
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.codec import encode
from tokenbus_common.protocol.request import MAX_REQUEST_BYTES, InferenceRequest
from tokenbus_common.settings import GatewaySettings


class Admission:
    def __init__(self, settings: GatewaySettings) -> None:
        self.draining = False
        self.open: Counter[str] = Counter()  # requests by tenant
        self._settings, self._tenants = settings, [_digest(key) for key in settings.api_key]

    def tenant(self, key: str | None) -> str:
        """Only a key's digest goes any further, and onto the bus."""
        digest = _digest(key or "")
        if not self._tenants:
            return ""
        if not sum(hmac.compare_digest(digest, tenant) for tenant in self._tenants):
            raise RequestError("the API key is wrong" if key else "an API key is needed", "unauthorized")
        return digest

    def check_size(self, size: int, model: ModelInfo | None) -> None:
        """Parsing a request holds every stream up, so its limit follows the context."""
        limit = min(MAX_REQUEST_BYTES, (4 << 20) + 16 * model.max_total_tokens if model else math.inf)
        if size > limit:
            raise RequestError(f"the request is larger than the limit of {limit} bytes", "too_large")

    def check(self, ask: InferenceRequest, tenant: str, model: ModelInfo | None) -> None:
        settings = self._settings
        if self.draining:
            raise RequestError("the server is shutting down", "draining")
        if self.open.total() >= settings.max_concurrent_requests:
            raise RequestError(f"{self.open.total()} requests are open, which is the limit", "overloaded")
        if self.open[tenant] >= (settings.max_concurrent_requests_per_key or math.inf):
            raise RequestError(f"{self.open[tenant]} requests are open with this key, which is the limit", "overloaded")
        if ask.sampling.priority and not settings.allow_priority:
            raise RequestError("priority: this server was not started with --allow-priority")
        length = len(ask.prompt) if isinstance(ask.prompt, list) and not ask.sampling.truncate_prompt_tokens else 0
        if model and length > model.max_total_tokens:
            raise RequestError(f"the prompt has {length} tokens; the context has {model.max_total_tokens}")
        _packed_size(ask)

    def check_together(self, asks: list[InferenceRequest], model: ModelInfo | None) -> None:
        """Each choice travels with a copy of its prompt, so the limit on a body holds for their sum."""
        most = min(self._settings.max_concurrent_requests, self._settings.max_concurrent_requests_per_key or math.inf)
        if len(asks) > most:
            raise RequestError(f"the request has {len(asks)} choices or inputs, and {most} may be open at once")
        for size in accumulate(map(_packed_size, asks)):
            self.check_size(size, model)


def _packed_size(ask: InferenceRequest) -> int:
    try:
        return len(encode(ask))
    except UnicodeEncodeError:
        raise RequestError("the request has a lone surrogate, which is no Unicode text") from None
    except (OverflowError, AttributeError):  # msgpack hands an integer that it cannot pack to our default
        raise RequestError("the request has an integer of more than 64 bits") from None


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]
