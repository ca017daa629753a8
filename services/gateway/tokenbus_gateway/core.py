"""The gateway's core: the table of open requests.

When a service is lost, the table sends each affected request again as a new attempt, with its tokens so far.
"""

import math
import random
from collections import Counter
from collections.abc import Callable

from tokenbus_common.errors import RequestError
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.codec import Message
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.model_info import PLACEHOLDERS
from tokenbus_common.protocol.output import DirectResult, Output, OutputExtras
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Failed, MetricEvent
from tokenbus_common.tracing import Span
from tokenbus_gateway.accounting import Accounting, tenant_labels
from tokenbus_gateway.admission import Admission, MeasuredChoice
from tokenbus_gateway.attempts import Attempts
from tokenbus_gateway.catalog import Catalog, ServedModel
from tokenbus_gateway.images.limits import check_count
from tokenbus_gateway.images.store import ChatImages, ImageStore
from tokenbus_gateway.metrics import Metrics
from tokenbus_gateway.output import NO_EXTRA, OutputChunk, Usage
from tokenbus_gateway.request import Caller, Listener, Request, WallClock, local_time, with_defaults
from tokenbus_gateway.routing import can_move, missing_role, possible_upstreams, would_wait
from tokenbus_gateway.unsent import UnsentRequests
from tokenbus_gateway.upstream import Upstream

MAX_FAILED_ATTEMPTS = 10  # in a row, with no token between them
DEADLINE_POLL_SECONDS = 0.05
RECOVERY_POLL_SECONDS = 0.25
ANONYMOUS = Caller()


class RequestTable:
    """Frontends call `open` and `cancel`, and each bus's Upstream reports here. Call `tick` after every `wake`."""

    def __init__(self, plan: GatewayPlan, rng: random.Random, now: float, wall_clock: WallClock = local_time) -> None:
        self.admission = Admission(plan, now)
        self.metrics = Metrics()
        self._accounting = Accounting(self.metrics)
        self.catalog = Catalog(lambda bus, now: Upstream(bus, self, now))
        self.images = ImageStore()
        self.wake: Callable[[], None] = lambda: None
        self.load_images: Callable[[ChatImages], None] = lambda _: None  # leads to `on_images_loaded`
        self._rng = rng
        self._wall_clock = wall_clock  # read only for the time that a chat template sees

        self.requests: dict[Request, None] = {}  # an ordered set
        self.unsent = UnsentRequests()
        self._attempts = Attempts(rng)
        self._deadlines: dict[Request, float] = {}
        self._next_deadline_check = math.inf  # never later than the earliest deadline
        self._next_recovery_check = now
        self.last_serving_time = -math.inf  # of any model
        self.apply(plan, now)

    def apply(self, plan: GatewayPlan, now: float) -> None:
        self.plan = plan
        self.admission.configure(plan, now)
        self.images.configure(plan, keeps_room=self.admission.keeps_room)
        self.catalog.apply(plan.models, now)
        self.metrics.configure(self.catalog.models, tenant_labels(plan, self.admission))
        self._reroute()
        self.wake()

    def open(
        self,
        inputs: InferenceRequest,
        listener: Listener,
        now: float,
        caller: Caller = ANONYMOUS,
        choice: MeasuredChoice | None = None,
    ) -> Request:
        """Start a request, or raise RequestError.

        The listener gets chunks until one has the usage, or until it gets an error. `choice` comes from
        `Admission.check_together`, for a request that is one of several.
        """
        served = None
        images = None
        try:
            served = self.catalog.find(inputs.model, inputs.task)
            if not inputs.output:  # A reply that another gateway has begun always waits.
                self._check_worth_waiting(served, inputs.task, caller.tenant, now)
            images = self._acquire_images(inputs, served, caller)
            ticket = self.admission.admit(inputs, caller.tenant, served.info, now, choice)
        except RequestError as error:
            if images:
                self.images.release(images)
            self.record_refusal(error, caller, served)
            raise
        names_no_model = not inputs.model or inputs.model in PLACEHOLDERS
        inputs = with_defaults(inputs, served, self._rng, self._wall_clock)
        request = Request(
            id=f"{self._rng.getrandbits(96):024x}",
            inputs=inputs,
            listener=listener,
            served=served,
            tenant=caller.tenant,
            ticket=ticket,
            span=Span(inputs.task, caller.traceparent),
            series=self.metrics.series(served, caller.tenant),
            log_entry=caller.log_entry,
            arrival_time=now,
            last_token_time=now,
            output_token_ids=list(inputs.output),
            images=images,
            names_no_model=names_no_model,
        )
        self.requests[request] = None
        self._accounting.opened(request)
        self._queue_attempt(request)
        if inputs.sampling.deadline:
            deadline = now + inputs.sampling.deadline
            self._deadlines[request] = deadline
            self._next_deadline_check = min(self._next_deadline_check, deadline)
        return request

    def record_refusal(self, error: RequestError, caller: Caller, served: ServedModel | None = None) -> None:
        """Count a request that is never opened."""
        self._accounting.refused(error, caller, served)

    def cancel(self, request: Request) -> None:
        """End a request without telling its listener. A request that has already ended is left alone."""
        if request in self.requests:
            self._close(request, None)

    def fail(self, request: Request, error: RequestError) -> None:
        self._close(request, error)
        request.listener(error)

    def on_attempt_message(self, upstream: Upstream, message: Message, now: float) -> None:
        match message:
            case Output():
                self._on_output(message, now)
            case Accepted():
                self._on_accepted(upstream, message, now)
            case MetricEvent():
                self._accounting.scheduler_event(self._attempts.requests.get(message.attempt), message)
            case DirectResult() if message.attempt in self._attempts.requests:
                self._on_direct_result(message)
            case Failed() if message.attempt in self._attempts.requests:
                self.fail(self._attempts.requests[message.attempt], RequestError(message.message, message.code))

    def on_upstream_change(self, upstream: Upstream, lost_ids: set[str]) -> None:
        for request in list(upstream.requests):
            if request.route and (request.tokenizer_id in lost_ids or request.route.detokenizer in lost_ids):
                self._retry(request)
        self._reroute()

    def image_bytes(self, digest: str) -> bytes | None:
        return self.images.get(digest)

    def on_images_loaded(self, images: ChatImages, error: RequestError | None) -> None:
        for request in [request for request in self.unsent if request.images is images]:
            if error:
                self.fail(request, error)
            else:
                self._queue_attempt(request)

    def tick(self, now: float) -> None:
        for request in self.unsent.take_untried():
            self._try_attempt(request)
        if now >= self._next_recovery_check:
            self._next_recovery_check = now + RECOVERY_POLL_SECONDS
            self._fail_unserved_requests(now)
            if self.catalog.is_serving:
                self.last_serving_time = now
        if now >= self._next_deadline_check:
            self._fail_overdue_requests(now)
        self.catalog.retiring = [upstream for upstream in self.catalog.retiring if upstream.requests]

    def poll_timeout(self) -> float:
        return DEADLINE_POLL_SECONDS if self._deadlines else RECOVERY_POLL_SECONDS

    def _check_worth_waiting(self, served: ServedModel, task: str, tenant: str, now: float) -> None:
        """A request waits for a model that is loading or recovering, as long as that harms no other model."""
        upstream = served.upstream
        if not would_wait(task, upstream):
            return
        if served.plan.failure:
            raise _cannot_start_error(served)
        if len(self.catalog.models) == 1:
            return
        has_timed_out = now - upstream.missing_since > self.plan.settings.recovery_timeout
        if has_timed_out or self._has_too_many_waiting(served, tenant):
            raise RequestError(f"the model {served.name} is down", "unavailable")

    def _has_too_many_waiting(self, served: ServedModel, tenant: str) -> bool:
        """Whether as many requests wait for this model as may still be opened, by anyone or by this tenant."""
        num_waiting = self.unsent.count(served)
        num_free = self.plan.settings.max_concurrent_requests - len(self.requests)
        if num_waiting > 0 and num_waiting >= num_free:
            return True
        num_waiting_for_tenant = self.unsent.count(served, tenant)
        return num_waiting_for_tenant > 0 and num_waiting_for_tenant >= self.admission.num_free(tenant)

    def _acquire_images(self, inputs: InferenceRequest, served: ServedModel, caller: Caller) -> ChatImages | None:
        num_images = len(inputs.chat.image_parts) if inputs.chat else 0
        if not inputs.chat or not num_images:
            return None
        if served.info:
            check_count(num_images, served.info)
        return self.images.acquire(inputs.chat, caller.tenant, caller.images_digest)

    def _reroute(self) -> None:
        """Move what can be moved off the retiring buses, and try every unsent request again."""
        for old in self.catalog.retiring:
            for request in list(old.requests):
                if request.served.upstreams and can_move(request, old, request.served.upstream):
                    self._attempts.end(request, send_cancel=True)
                    request.set_upstream(request.served.upstream)
                    self._queue_attempt(request)
        if self.unsent:
            self.unsent.mark_all_untried()
            self.wake()

    def _on_output(self, output: Output, now: float) -> None:
        request_by_attempt = self._attempts.requests
        for attempt, num_rows in Counter(output.attempts).items():
            if request := request_by_attempt.get(attempt):
                self._accounting.tokens_arrived(request, num_rows, now)
                request.last_token_time = now
        # An attempt may have several rows, and only the last of them ends the reply.
        last_rows = {attempt: row for row, attempt in enumerate(output.attempts)} if output.ends else {}
        num_tokens = 0
        rows = zip(output.attempts, output.token_ids, output.texts, strict=True)
        for row, (attempt, token_id, text) in enumerate(rows):
            request = request_by_attempt.get(attempt)
            if request is None:
                continue  # The attempt was cancelled after it was accepted, and the scheduler has been told.
            request.failed_attempts = 0

            extra = output.extras.get(row, NO_EXTRA)
            if request.inputs.sampling.max_tokens == 0:  # The client wants only the prompt and its logprobs.
                chunk = OutputChunk(extra=OutputExtras(echo=extra.echo, prompt_logprobs=extra.prompt_logprobs))
            else:
                chunk = OutputChunk(text, [token_id], extra)
                request.output_token_ids.append(token_id)
                if request.ticket.tokens:
                    request.ticket.tokens.count_reply_token(now)
                num_tokens += 1
                request.series.num_generated_tokens += 1
                if extra.reasoning:
                    request.num_reasoning_tokens += 1

            end = output.ends.get(attempt)
            if end and row == last_rows[attempt]:
                chunk.finish_reason = end.finish_reason if chunk.token_ids else "length"
                chunk.stop_string = end.stop_string
                self._finish(request, chunk, end.num_cached_tokens)
            request.listener(chunk)
        self.metrics.generation_tokens.inc(num_tokens)

    def _on_accepted(self, upstream: Upstream, accepted: Accepted, now: float) -> None:
        request = self._attempts.requests.get(accepted.attempt)
        if request is None:
            # The first cancel reached the scheduler before the attempt did.
            upstream.send(HUB, Cancel(attempt=accepted.attempt))
            return
        self._attempts.release_tokenizer(request)
        is_first_acceptance = request.num_prompt_tokens is None
        request.num_prompt_tokens = accepted.num_prompt_tokens
        if request.ticket.tokens:
            request.ticket.tokens.count_prompt(accepted.num_prompt_tokens, now)
        if is_first_acceptance:
            self._accounting.accepted(request, accepted.num_prompt_tokens)
            request.listener(OutputChunk(num_prompt_tokens=accepted.num_prompt_tokens))

    def _on_direct_result(self, result: DirectResult) -> None:
        request = self._attempts.requests[result.attempt]
        chunk = OutputChunk(result.text, result.token_ids, finish_reason="stop", vector=result.embedding)
        self._finish(request, chunk, num_cached_tokens=0)
        request.listener(chunk)

    def _fail_unserved_requests(self, now: float) -> None:
        timeout = self.plan.settings.recovery_timeout
        overdue = [request for request in self.requests if now - request.last_token_time > timeout]
        for request in overdue:
            upstream = request.upstream or request.served.upstream
            role = missing_role(request, upstream)
            if role and now - upstream.missing_since > timeout:
                cause = f"waited {timeout:g} s for a {role}, and none has joined"
                self.fail(request, RequestError(cause, "unavailable"))

    def _fail_overdue_requests(self, now: float) -> None:
        overdue = [request for request, deadline in self._deadlines.items() if now >= deadline]
        for request in overdue:
            cause = f"the deadline of {request.inputs.sampling.deadline:g} s has passed"
            self.fail(request, RequestError(cause, "deadline"))
        self._next_deadline_check = min(self._deadlines.values(), default=math.inf)

    def _queue_attempt(self, request: Request) -> None:
        self.unsent.add(request)
        self.wake()

    def _try_attempt(self, request: Request) -> None:
        if request.names_no_model and request.upstream is None:
            self._choose_model_again(request)
        upstreams = possible_upstreams(request)
        for upstream in upstreams:
            if missing_role(request, upstream) is None:
                self._start_attempt(request, upstream)
                return
        if not upstreams:
            cause = "the server now serves another model" if request.upstream else "the model has been removed"
            self.fail(request, RequestError(cause, "unavailable"))
        elif request.served.plan.failure and not request.output_token_ids:
            self.fail(request, _cannot_start_error(request.served))

    def _choose_model_again(self, request: Request) -> None:
        """A scheduler may have described its model since the request came."""
        served = self.catalog.find(None, request.inputs.task)
        if served is not request.served:
            self.unsent.set_model(request, served)
            self._accounting.rerouted(request)

    def _start_attempt(self, request: Request, upstream: Upstream) -> None:
        images = request.images
        try:
            request.adapter = request.adapter_on(upstream.model) if upstream.model else None
            if images and upstream.model:  # The model may have been unknown, or another, when the request came.
                check_count(len(images.urls), upstream.model)
        except RequestError as error:
            self.fail(request, error)
            return
        if images and not images.is_loaded:
            if images.cancel_loading is None:
                self.load_images(images)
            return
        self.unsent.discard(request)
        weight = self.admission.weight(request.tenant)
        self._attempts.start(request, upstream, weight=weight, recovery_timeout=self.plan.settings.recovery_timeout)

    def _retry(self, request: Request) -> None:
        request.failed_attempts += 1
        if request.failed_attempts >= MAX_FAILED_ATTEMPTS:
            cause = f"a service was lost in each of {request.failed_attempts} attempts at this request"
            self.fail(request, RequestError(cause, "internal"))
            return
        self._accounting.recovering(request)
        self._attempts.end(request, send_cancel=True)
        self._queue_attempt(request)

    def _finish(self, request: Request, last_chunk: OutputChunk, num_cached_tokens: int) -> None:
        last_chunk.usage = Usage(
            prompt_tokens=request.num_prompt_tokens or 0,
            completion_tokens=len(request.output_token_ids),
            cached_tokens=num_cached_tokens,
            reasoning_tokens=request.num_reasoning_tokens,
        )
        self._close(request, last_chunk)

    def _close(self, request: Request, end: OutputChunk | RequestError | None) -> None:
        """`end` is the reply's last chunk, or its error, or None if it was cancelled."""
        del self.requests[request]
        self.unsent.discard(request)
        self._deadlines.pop(request, None)
        self.admission.release(request.ticket)
        if request.images:
            self.images.release(request.images)
        self._accounting.closed(request, end)
        self._attempts.end(request, send_cancel=not isinstance(end, OutputChunk))
        request.set_upstream(None)


def _cannot_start_error(served: ServedModel) -> RequestError:
    return RequestError(f"the model {served.name} cannot start: {served.plan.failure}", "unavailable")
