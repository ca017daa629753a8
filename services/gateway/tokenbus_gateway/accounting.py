"""What each request leaves behind for operators: its metrics, its part of a log line, and its span."""

from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.tracing import Attributes
from tokenbus_gateway.admission import Admission
from tokenbus_gateway.catalog import ServedModel
from tokenbus_gateway.metrics import Metrics
from tokenbus_gateway.output import OutputChunk
from tokenbus_gateway.request import Caller, Request

OPERATION_NAMES = {"generate": "text_completion", "embed": "embeddings"}  # OpenTelemetry's, by task
TRACED_SAMPLING_FIELDS = ("max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")


def tenant_labels(plan: GatewayPlan, admission: Admission) -> dict[str, str]:
    """By the tenant's name. The name of an --api-key is its digest, against which guesses could be checked."""
    labels = {"": ""}
    for position, key in enumerate(plan.settings.api_key, start=1):
        labels.setdefault(admission.tenant(key), f"api-key:{position}")
    return labels | {name: name for name in plan.tenants}


class Accounting:
    """The request table reports each event of a request here."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def refused(self, error: RequestError, caller: Caller, served: ServedModel | None) -> None:
        self._metrics.requests.labels(error.code).inc()
        self._metrics.series(served, caller.tenant).outcomes[error.code] += 1
        if entry := caller.log_entry:
            entry.set_error(error)
            if served:
                entry.model = served.name or ""

    def opened(self, request: Request) -> None:
        request.series.num_open_requests += 1
        if request.log_entry and request.log_entry.first_choice_id is None:
            request.log_entry.first_choice_id = request.id

    def rerouted(self, request: Request) -> None:
        """The request has been given another model, before its first attempt."""
        request.series.num_open_requests -= 1
        request.series = self._metrics.series(request.served, request.tenant)
        request.series.num_open_requests += 1

    def accepted(self, request: Request, num_prompt_tokens: int) -> None:
        """Called once, whatever the number of attempts."""
        request.series.num_prompt_tokens += num_prompt_tokens

    def tokens_arrived(self, request: Request, num_tokens: int, now: float) -> None:
        """Called before the tokens are added. Those that arrive together share the time since the one before them."""
        seconds = now - request.last_token_time
        if not request.output_token_ids:
            request.series.time_to_first_token.observe(seconds)
            seconds = 0
            num_tokens -= 1
        if num_tokens:
            request.series.inter_token_latency.observe(seconds, num_tokens)

    def scheduler_event(self, request: Request | None, event: MetricEvent) -> None:
        """`request` is None once the attempt has ended, which may be before its counts of tokens and blocks arrive."""
        match event.event:
            case "drafted":
                self._metrics.draft_tokens.inc(event.num_draft_tokens)
                self._metrics.accepted_tokens.inc(event.num_accepted_tokens)
            case "fetched":
                self._metrics.fetched_blocks.inc(event.num_peer_blocks)
                self._metrics.disk_blocks.inc(event.num_disk_blocks)
                self._metrics.missed_blocks.inc(event.num_missed_blocks)
            case "recomputed":
                self._metrics.recomputed_tokens.inc(event.num_tokens)
            case "started" if request:
                request.series.queue_time.observe(event.queue_seconds)
            case "preempted" if request:
                self._metrics.preemptions.inc()
            case "recovered" if request:
                self.recovering(request)

    def recovering(self, request: Request) -> None:
        self._metrics.recoveries.inc()
        log.info(
            "recovering",
            x_request_id=request.log_entry.x_request_id if request.log_entry else None,
            request=request.id,
            completion_tokens=len(request.output_token_ids),
        )

    def closed(self, request: Request, end: OutputChunk | RequestError | None) -> None:
        """`end` is the reply's last chunk, or its error, or None if it was cancelled."""
        last_chunk = end if isinstance(end, OutputChunk) else None
        error = end if isinstance(end, RequestError) else None
        outcome = error.code if error else "finished" if last_chunk else "cancelled"
        num_prompt_tokens = request.num_prompt_tokens or 0
        num_cached_tokens = last_chunk.usage.cached_tokens if last_chunk and last_chunk.usage else 0

        self._metrics.requests.labels(outcome).inc()
        if last_chunk:
            self._metrics.prompt_tokens.inc(num_prompt_tokens)
            self._metrics.cached_tokens.inc(num_cached_tokens)
        request.series.outcomes[outcome] += 1
        request.series.num_open_requests -= 1
        request.series.num_cached_tokens += num_cached_tokens

        if entry := request.log_entry:
            entry.model = request.served.name or ""
            entry.adapter = _adapter_name(request)
            entry.num_prompt_tokens += num_prompt_tokens
            entry.num_cached_tokens += num_cached_tokens
            entry.num_completion_tokens += len(request.output_token_ids) - len(request.inputs.output)
            entry.is_cancelled |= end is None
            if error:
                entry.set_error(error)

        if request.span.is_recording:
            request.span.set_attributes(_span_attributes(request, last_chunk))
        request.span.end(
            error.code if error else None,
            request=request.id,
            outcome=outcome,
            completion_tokens=len(request.output_token_ids),
        )


def _adapter_name(request: Request) -> str | None:
    """A name that the server does not know is the client's text, and is not shown."""
    name = request.inputs.model
    return name if name in request.served.adapter_names else None


def _span_attributes(request: Request, last_chunk: OutputChunk | None) -> Attributes:
    """Those of OpenTelemetry's semantic conventions for generative AI that hold no text of the client's."""
    inputs = request.inputs
    model_name = _adapter_name(request) or request.served.name or ""
    operation = "chat" if inputs.chat and inputs.task == "generate" else OPERATION_NAMES.get(inputs.task, inputs.task)
    attributes: Attributes = {
        "gen_ai.provider.name": "tokenbus",
        "gen_ai.operation.name": operation,
        "gen_ai.request.model": model_name,
        "gen_ai.usage.input_tokens": request.num_prompt_tokens or 0,
    }
    if inputs.task == "generate":
        attributes["gen_ai.usage.output_tokens"] = len(request.output_token_ids)
        for name in inputs.sampling.model_fields_set.intersection(TRACED_SAMPLING_FIELDS):
            if (value := getattr(inputs.sampling, name)) is not None:
                attributes[f"gen_ai.request.{name}"] = value
    if last_chunk and last_chunk.usage:
        attributes["gen_ai.response.id"] = request.id
        attributes["gen_ai.response.model"] = model_name
        attributes["gen_ai.response.finish_reasons"] = [last_chunk.finish_reason or "stop"]
        attributes["gen_ai.usage.cache_read.input_tokens"] = last_chunk.usage.cached_tokens
        attributes["gen_ai.usage.reasoning.output_tokens"] = last_chunk.usage.reasoning_tokens
    if entry := request.log_entry:
        attributes["tokenbus.x_request_id"] = entry.x_request_id
        attributes["tokenbus.tenant"] = entry.tenant
    return attributes
