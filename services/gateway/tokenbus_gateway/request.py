"""The state of one open request in the gateway."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.control import PIPELINE_ROLES, Role
from tokenbus_common.protocol.model_info import PLACEHOLDERS, AdapterInfo, ModelInfo
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import DEFAULT_COMPLETION_TOKENS, TRUNCATE_TO_FIT, InferenceRequest
from tokenbus_common.tracing import Span
from tokenbus_gateway.admission import Ticket
from tokenbus_gateway.catalog import ServedModel
from tokenbus_gateway.images.store import ChatImages
from tokenbus_gateway.output import OutputChunk
from tokenbus_gateway.request_log import LogEntry
from tokenbus_gateway.series import TenantSeries
from tokenbus_gateway.upstream import Upstream

Listener = Callable[[OutputChunk | RequestError], None]
WallClock = Callable[[], datetime]

NEEDED_TO_TOKENIZE: list[Role] = ["scheduler", "tokenizer"]  # The scheduler only relays the messages.


@dataclass(frozen=True)
class Caller:
    """Who sent a request, and the trace and the log line that the request belongs to."""

    tenant: str = ""
    traceparent: str | None = None
    log_entry: LogEntry | None = None
    images_digest: str | None = None  # with which the SDK pins the images of a reply that it continues


@dataclass(eq=False)
class Request:
    id: str
    inputs: InferenceRequest
    listener: Listener
    served: ServedModel
    tenant: str
    ticket: Ticket
    span: Span
    series: TenantSeries
    log_entry: LogEntry | None
    arrival_time: float
    last_token_time: float  # the arrival time, until the first token
    output_token_ids: list[int]
    images: ChatImages | None = None
    names_no_model: bool = False  # Until its first attempt, it goes to whichever model can do its task.
    num_prompt_tokens: int | None = None  # None until the scheduler has accepted an attempt
    num_reasoning_tokens: int = 0
    upstream: Upstream | None = None  # of the latest attempt
    model: ModelInfo | None = None  # as it was when that attempt began
    adapter: AdapterInfo | None = None  # of that attempt
    route: Route | None = None  # of the current attempt
    tokenizer_id: str | None = None  # set until the current attempt has reached the scheduler
    failed_attempts: int = 0  # since the last token

    @property
    def needed_roles(self) -> list[Role]:
        return roles_for(self.inputs.task)

    def set_upstream(self, upstream: Upstream | None) -> None:
        """Also moves the request from the old bus's `requests` to the new one's."""
        if self.upstream:
            del self.upstream.requests[self]
        self.upstream = upstream
        if upstream:
            upstream.requests[self] = None

    def can_continue(self, new: ModelInfo) -> bool:
        """Whether this model may continue the reply."""
        old = self.model
        if old is None or not self.output_token_ids:
            return True
        is_cut_to_fit = self.inputs.sampling.truncate_prompt_tokens == TRUNCATE_TO_FIT
        has_same_lengths = old.max_input_tokens == new.max_input_tokens and old.max_total_tokens == new.max_total_tokens
        if is_cut_to_fit and not has_same_lengths:  # The prompt would be cut at another token.
            return False
        adapter_digest = self.adapter.digest if self.adapter else None
        has_adapter = self._keeps_adapter(new) or adapter_digest == new.adapter_digest(self.inputs.model)
        return old.digest == new.digest and has_adapter

    def adapter_on(self, model: ModelInfo) -> AdapterInfo | None:
        """The adapter for the next attempt. Raises RequestError if the model has none of the request's name."""
        return self.adapter if self._keeps_adapter(model) else model.adapter_named(self.inputs.model)

    def _keeps_adapter(self, new: ModelInfo) -> bool:
        """A model with slots can load an adapter that has since been replaced or removed."""
        if self.adapter is None or self.model is None or not new.max_loras:
            return False
        return self.model.digest == new.digest


def roles_for(task: str) -> list[Role]:
    return NEEDED_TO_TOKENIZE if task in ("tokenize", "detokenize") else PIPELINE_ROLES


def local_time() -> datetime:
    return datetime.now().astimezone()


def with_defaults(
    inputs: InferenceRequest, served: ServedModel, rng: random.Random, wall_clock: WallClock
) -> InferenceRequest:
    """Fill in what the client left open, so that every attempt at the request gives the same reply."""
    seed = inputs.sampling.seed
    if seed is None:
        seed = rng.getrandbits(63)

    max_tokens = inputs.sampling.max_tokens
    if inputs.task in ("embed", "rerank"):
        max_tokens = 1
    elif max_tokens is None and not inputs.chat:
        max_tokens = DEFAULT_COMPLETION_TOKENS

    # The base model's name is dropped, because a restarted scheduler may serve the same model under another name.
    model_name = inputs.model
    if model_name in PLACEHOLDERS or (served.name and model_name not in served.adapter_names):
        model_name = None

    # A chat template may print today's date.
    prompt_time = inputs.prompt_time
    if inputs.chat and prompt_time is None:
        prompt_time = wall_clock().isoformat(timespec="seconds")

    sampling = inputs.sampling.model_copy(update={"seed": seed, "max_tokens": max_tokens})
    return inputs.model_copy(update={"model": model_name, "prompt_time": prompt_time, "sampling": sampling})
