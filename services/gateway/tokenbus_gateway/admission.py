"""Admission control: API keys, the tenants' limits, and the limits on requests that need no tokenizer."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from pydantic import BaseModel

from tokenbus_common.errors import RequestError
from tokenbus_common.fairness import leaves_room_for_others, most_for_one_tenant
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.codec import encode
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.settings import TenantSettings
from tokenbus_gateway.images.parts import with_digest_urls
from tokenbus_gateway.size_limit import SizeLimit
from tokenbus_gateway.token_limit import TokenBucket, TokenCharge

MAX_OPEN_REQUEST_BYTES = 512 << 20  # of memory, for the prompts and parameters of all open requests
BYTES_PER_OBJECT = 32  # roughly what a token id or a JSON value takes in memory, beyond its packed size
RESUMED_STREAM_HEADROOM = 2  # A tenant may have this many times its open requests, if the rest began elsewhere.
DEFAULT_TENANT = TenantSettings()  # for a key of --api-key, and for a tenant that has left the file


@dataclass(frozen=True)
class Ticket:
    """What an open request counts for."""

    tenant: str
    num_bytes: int
    tokens: TokenCharge | None  # None without a limit on tokens


@dataclass(frozen=True)
class MeasuredChoice:
    """What `check_together` knows of one choice, so that `admit` need not pack it again."""

    packed_size: int
    is_first: bool


class Admission:
    """Decides whether a request may be opened. Every refusal is a RequestError."""

    def __init__(self, plan: GatewayPlan, now: float) -> None:
        self.draining = False
        self._num_open: Counter[str] = Counter()  # by tenant, as are the next two
        self._num_open_bytes: Counter[str] = Counter()
        self._buckets: dict[str, TokenBucket] = {}
        self.configure(plan, now)

    def configure(self, plan: GatewayPlan, now: float) -> None:
        """Take new keys and limits. Open requests go on, and each tenant keeps its counts."""
        self._settings = plan.settings
        self._tenants = plan.tenants
        num_tenants = len(plan.tenants) + len(plan.settings.api_key)
        self.keeps_room = bool(plan.tenants) and num_tenants > 1  # whether each tenant must leave room for the others
        old_buckets = self._buckets
        self._buckets = {}
        for name, tenant in plan.tenants.items():
            if tenant.tokens_per_minute:
                self._buckets[name] = old_buckets.get(name) or TokenBucket(tenant.tokens_per_minute, now)
                self._buckets[name].set_limit(tenant.tokens_per_minute, now)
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

    def weight(self, tenant: str) -> float | None:
        """For `Route.weight`."""
        return self._tenants.get(tenant, DEFAULT_TENANT).weight if self._tenants else None

    def check_not_draining(self) -> None:
        if self.draining:
            raise RequestError("the server is shutting down", "draining")

    def check_together(
        self, choices: list[InferenceRequest], size_limit: SizeLimit, tenant: str = ""
    ) -> list[MeasuredChoice]:
        """Check the choices or inputs of one HTTP request, before any of them is opened."""
        max_open = self._settings.max_concurrent_requests
        if self.keeps_room:
            max_open = most_for_one_tenant(max_open)
        max_open = min(max_open, self._max_open(tenant) or max_open)
        if len(choices) > max_open:
            raise RequestError(f"the request has {len(choices)} choices or inputs, and {max_open} may be open at once")

        # Each choice travels with a copy of its prompt, so the limit on a body holds for the sum of the choices.
        total_bytes = 0
        measured: list[MeasuredChoice] = []
        for index, choice in enumerate(choices):
            packed_size = _packed_size(choice)
            total_bytes += packed_size
            size_limit.check_text(total_bytes)
            measured.append(MeasuredChoice(packed_size, is_first=index == 0))
        return measured

    def admit(
        self, inputs: InferenceRequest, tenant: str, model: ModelInfo | None, now: float, choice: MeasuredChoice | None
    ) -> Ticket:
        """Check a request, and count it as open until `release`. `choice` is None for a request that stands alone."""
        is_resumed = bool(inputs.output)
        self._check_load(tenant, is_resumed)
        if inputs.sampling.priority and not self._settings.allow_priority:
            raise RequestError("priority: this server was not started with --allow-priority")
        if model:
            _check_prompt_length(inputs, model)
        packed_size = choice.packed_size if choice else _packed_size(inputs)
        num_bytes = packed_size + BYTES_PER_OBJECT * _count_objects(inputs)
        self._check_memory(tenant, num_bytes, is_resumed)

        # The first choice decides for all, or a request with more than a minute's tokens would never be admitted.
        is_later_choice = choice is not None and not choice.is_first
        bucket = None if inputs.task in ("tokenize", "detokenize") else self._buckets.get(tenant)
        if bucket and not is_later_choice:
            bucket.check(now, is_resumed)
        self._num_open[tenant] += 1
        self._num_open_bytes[tenant] += num_bytes
        tokens = TokenCharge(bucket, _without_image_data(inputs), now) if bucket else None
        return Ticket(tenant, num_bytes, tokens)

    def release(self, ticket: Ticket) -> None:
        self._num_open[ticket.tenant] -= 1
        self._num_open_bytes[ticket.tenant] -= ticket.num_bytes
        if ticket.tokens:
            ticket.tokens.settle()

    def num_free(self, tenant: str) -> int:
        """How many more requests the tenant may open, under its own limit and the gateway's."""
        num_free = self._settings.max_concurrent_requests - self._num_open.total()
        max_open = self._max_open(tenant)
        return min(num_free, max_open - self._num_open[tenant]) if max_open else num_free

    def _max_open(self, tenant: str) -> int | None:
        own_limit = self._tenants.get(tenant, DEFAULT_TENANT).max_concurrent_requests
        return own_limit or self._settings.max_concurrent_requests_per_key

    def _check_load(self, tenant: str, is_resumed: bool) -> None:
        self.check_not_draining()
        num_open = self._num_open.total()
        if num_open >= self._settings.max_concurrent_requests:
            raise RequestError(f"{num_open} requests are open, which is the limit", "overloaded")
        num_open_with_key = self._num_open[tenant]
        max_open_with_key = self._max_open(tenant)
        if max_open_with_key and is_resumed and tenant in self._tenants:
            max_open_with_key *= RESUMED_STREAM_HEADROOM
        if max_open_with_key and num_open_with_key >= max_open_with_key:
            raise RequestError(f"{num_open_with_key} requests are open with this key, which is the limit", "overloaded")
        num_free = self._settings.max_concurrent_requests - num_open
        if self.keeps_room and not is_resumed and not leaves_room_for_others(num_open_with_key, 1, num_free):
            cause = f"{num_open_with_key} requests are open with this key, and the rest is kept for other tenants"
            raise RequestError(cause, "overloaded")

    def _check_memory(self, tenant: str, num_bytes: int, is_resumed: bool) -> None:
        num_free_bytes = MAX_OPEN_REQUEST_BYTES - self._num_open_bytes.total()
        if num_bytes > num_free_bytes:
            cause = f"the open requests would pass the limit of {MAX_OPEN_REQUEST_BYTES} bytes together"
            raise RequestError(cause, "overloaded")
        leaves_room = leaves_room_for_others(self._num_open_bytes[tenant], num_bytes, num_free_bytes)
        if self.keeps_room and not is_resumed and not leaves_room:
            raise RequestError("the rest of the memory for open requests is kept for other tenants", "overloaded")


def _check_prompt_length(inputs: InferenceRequest, model: ModelInfo) -> None:
    """Only a prompt of token ids has a length that is known before the tokenizer has seen it."""
    if not isinstance(inputs.prompt, list) or inputs.sampling.truncate_prompt_tokens:
        return
    if len(inputs.prompt) > model.max_total_tokens:
        raise model.prompt_too_long(len(inputs.prompt))


def _without_image_data(inputs: InferenceRequest) -> InferenceRequest:
    """The images' bytes are neither text nor on the bus, and have limits of their own."""
    if not inputs.chat or not (parts := inputs.chat.image_parts):
        return inputs
    return inputs.model_copy(update={"chat": with_digest_urls(inputs.chat, [""] * len(parts))})


def _packed_size(inputs: InferenceRequest) -> int:
    """Return the request's size on the bus, and refuse a request that the bus cannot carry."""
    try:
        return len(encode(_without_image_data(inputs)))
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
