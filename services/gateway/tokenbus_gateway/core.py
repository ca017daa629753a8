"""The gateway's core: the table of open requests.

When a service is lost, the table sends each affected request again as a new attempt, with its tokens so far.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, ClusterStatus, Ready, Role, Welcome
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.output import DirectResult, Output, OutputExtras
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Encode, Failed, MetricEvent
from tokenbus_common.settings import GatewaySettings
from tokenbus_common.tracing import Span
from tokenbus_gateway.admission import Admission
from tokenbus_gateway.metrics import Metrics
from tokenbus_gateway.output import NO_EXTRA, OutputChunk, Usage
from tokenbus_gateway.request import NEEDED, Listener, WallClock, local_time, with_defaults
from tokenbus_gateway.request import Caller as Caller
from tokenbus_gateway.request import Request as Request

MAX_FAILED_ATTEMPTS = 10  # in a row, with no token between them
DEADLINE_POLL_SECONDS = 0.05
ANONYMOUS = Caller()


class RequestTable(Core):
    """Frontends call `open` and `cancel`. The service loop calls `receive`, `tick` and `reset`."""

    def __init__(
        self, settings: GatewaySettings, rng: random.Random, now: float, wall_clock: WallClock = local_time
    ) -> None:
        self.admission = Admission(settings)
        self.metrics = Metrics()
        self.wake: Callable[[], None] = lambda: None  # asks the service loop for a tick
        self._recovery_timeout = settings.recovery_timeout
        self._rng = rng
        self._wall_clock = wall_clock  # read only for the time that a chat template sees
        self._outbox: Outbox = []

        self.id = ""  # this gateway's member id
        self.model: ModelInfo | None = None
        self.cluster = ClusterStatus(members=[])
        self.missing = NEEDED  # the roles that have no ready member
        self._missing_since = now
        self._num_attempts: Counter[str] = Counter()  # by the member id of a tokenizer or detokenizer

        # The dicts without values are ordered sets.
        self.requests: dict[Request, None] = {}
        self.unsent: dict[Request, None] = {}
        self._by_attempt: dict[int, Request] = {}
        self._attempt_ids = itertools.count(rng.getrandbits(62))  # a random start keeps gateways' ids apart
        self._deadlines: dict[Request, float] = {}
        self._next_deadline_check = math.inf  # never later than the earliest deadline

    @property
    def sampling_defaults(self) -> dict[str, int | float]:
        return self.model.sampling_defaults if self.model else {}

    def open(self, inputs: InferenceRequest, listener: Listener, now: float, caller: Caller = ANONYMOUS) -> Request:
        """Start a request, or raise RequestError.

        The listener gets chunks until one has the usage, or until it gets an error.
        """
        try:
            num_bytes = self.admission.admit(inputs, caller.tenant, self.model)
        except RequestError as error:
            self.record_refusal(error)
            raise
        inputs = with_defaults(inputs, self.model, self._rng, self._wall_clock)
        request = Request(
            id=f"{self._rng.getrandbits(96):024x}",
            inputs=inputs,
            listener=listener,
            tenant=caller.tenant,
            num_bytes=num_bytes,
            span=Span(inputs.task, caller.traceparent),
            arrival_time=now,
            last_token_time=now,
            output_token_ids=list(inputs.output),
        )
        self.requests[request] = None
        self.unsent[request] = None
        if inputs.sampling.deadline:
            deadline = now + inputs.sampling.deadline
            self._deadlines[request] = deadline
            self._next_deadline_check = min(self._next_deadline_check, deadline)
        self.wake()
        return request

    def record_refusal(self, error: RequestError) -> None:
        """Count and log a request that is never opened. The cause is not logged, since it may quote the request."""
        self.metrics.requests.labels(error.code).inc()
        log.info("refused", code=error.code, param=error.param)

    def cancel(self, request: Request) -> None:
        """End a request without telling its listener. A request that has already ended is left alone."""
        if request in self.requests:
            log.info("cancelled", request=request.id, completion_tokens=len(request.output_token_ids))
            self._close(request, "cancelled")
            self.wake()

    def fail(self, request: Request, error: RequestError) -> None:
        # The cause of an invalid request is not logged, since a chat template's complaint may quote the prompt.
        cause = "" if error.code == "invalid_request" else str(error)
        log.info("failed", request=request.id, code=error.code, cause=cause)
        self._close(request, error.code)
        request.listener(error)

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Output():
                self._on_output(message, now)
            case Accepted():
                self._on_accepted(message)
            case MetricEvent():
                # The counts of draft tokens may arrive after their attempt has ended.
                if message.attempt in self._by_attempt or message.event == "drafted":
                    self.metrics.record(message)
            case DirectResult() if message.attempt in self._by_attempt:
                self._on_direct_result(message, now)
            case Failed() if message.attempt in self._by_attempt:
                self.fail(self._by_attempt[message.attempt], RequestError(message.message, message.code))
            case ClusterStatus():
                self._on_cluster_status(message, now)
            case Welcome():
                self._on_welcome(message)
                return [(HUB, Ready())]
        return []

    def tick(self, now: float) -> Outbox:
        if self.unsent:
            self._start_attempts()
        if self.missing and now - self._missing_since > self._recovery_timeout:
            self._fail_unserved_requests(now)
        if now >= self._next_deadline_check:
            self._fail_overdue_requests(now)
        outbox = self._outbox
        self._outbox = []
        return outbox

    def poll_timeout(self) -> float:
        return DEADLINE_POLL_SECONDS if self._deadlines else math.inf

    def reset(self, now: float) -> None:
        self._on_cluster_status(ClusterStatus(members=[]), now)
        self._outbox.clear()

    def _record_latencies(self, output: Output, now: float) -> None:
        """Tokens that arrive together share the time since the one before them."""
        for attempt, num_tokens in Counter(output.attempts).items():
            request = self._by_attempt.get(attempt)
            if request is None:
                continue
            if not request.output_token_ids:
                self.metrics.time_to_first_token.observe(now - request.last_token_time)
                request.last_token_time = now
                num_tokens -= 1
            for _ in range(num_tokens):
                self.metrics.inter_token_latency.observe((now - request.last_token_time) / num_tokens)
            request.last_token_time = now

    def _on_output(self, output: Output, now: float) -> None:
        self._record_latencies(output, now)
        # An attempt may have several rows, and only the last of them ends the reply.
        last_rows = {attempt: row for row, attempt in enumerate(output.attempts)} if output.ends else {}
        num_tokens = 0
        rows = zip(output.attempts, output.token_ids, output.texts, strict=True)
        for row, (attempt, token_id, text) in enumerate(rows):
            request = self._by_attempt.get(attempt)
            if request is None:
                continue  # The attempt was cancelled after it was accepted, and the scheduler has been told.
            request.failed_attempts = 0

            extra = output.extras.get(row, NO_EXTRA)
            if request.inputs.sampling.max_tokens == 0:  # The client wants only the prompt and its logprobs.
                chunk = OutputChunk(extra=OutputExtras(echo=extra.echo, prompt_logprobs=extra.prompt_logprobs))
            else:
                chunk = OutputChunk(text, [token_id], extra)
                request.output_token_ids.append(token_id)
                num_tokens += 1
                if extra.reasoning:
                    request.num_reasoning_tokens += 1

            end = output.ends.get(attempt)
            if end and row == last_rows[attempt]:
                chunk.finish_reason = end.finish_reason if chunk.token_ids else "length"
                chunk.stop_string = end.stop_string
                chunk.usage = self._finish(request, end.num_cached_tokens, now)
            request.listener(chunk)
        self.metrics.generation_tokens.inc(num_tokens)

    def _on_accepted(self, accepted: Accepted) -> None:
        request = self._by_attempt.get(accepted.attempt)
        if request is None:
            # The first cancel reached the scheduler before the attempt did.
            self._outbox.append((HUB, Cancel(attempt=accepted.attempt)))
            return
        self._release_tokenizer(request)
        is_first_acceptance = request.num_prompt_tokens is None
        request.num_prompt_tokens = accepted.num_prompt_tokens
        if is_first_acceptance:
            request.listener(OutputChunk(num_prompt_tokens=accepted.num_prompt_tokens))

    def _on_direct_result(self, result: DirectResult, now: float) -> None:
        request = self._by_attempt[result.attempt]
        usage = self._finish(request, num_cached_tokens=0, now=now)
        chunk = OutputChunk(result.text, result.token_ids, finish_reason="stop", usage=usage, vector=result.embedding)
        request.listener(chunk)

    def _on_cluster_status(self, cluster: ClusterStatus, now: float) -> None:
        lost_ids = {member.id for member in self.cluster.members} - {member.id for member in cluster.members}
        ready_roles = {member.role for member in cluster.members}
        if not self.missing:
            self._missing_since = now
        self.cluster = cluster
        self.missing = [role for role in NEEDED if role not in ready_roles]
        if not lost_ids:
            return
        for request in list(self._by_attempt.values()):
            assert request.route
            if request.tokenizer_id in lost_ids or request.route.detokenizer in lost_ids:
                self._retry(request)
        for member_id in lost_ids:
            del self._num_attempts[member_id]

    def _on_welcome(self, welcome: Welcome) -> None:
        if self.model:
            for request in list(self.requests):
                if not request.can_continue(old=self.model, new=welcome.model):
                    self.fail(request, RequestError("the server now serves another model", "unavailable"))
        self.model = welcome.model
        self.id = welcome.member_id

    def _fail_unserved_requests(self, now: float) -> None:
        overdue = [request for request in self.requests if now - request.last_token_time > self._recovery_timeout]
        for request in overdue:
            missing_role = self._first_missing_role(request)
            if missing_role:
                cause = f"waited {self._recovery_timeout:g} s for a {missing_role}, and none has joined"
                self.fail(request, RequestError(cause, "unavailable"))

    def _fail_overdue_requests(self, now: float) -> None:
        overdue = [request for request, deadline in self._deadlines.items() if now >= deadline]
        for request in overdue:
            cause = f"the deadline of {request.inputs.sampling.deadline:g} s has passed"
            self.fail(request, RequestError(cause, "deadline"))
        self._next_deadline_check = min(self._deadlines.values(), default=math.inf)

    def _first_missing_role(self, request: Request) -> Role | None:
        for role in self.missing:
            if role in request.needed_roles:
                return role
        return None

    def _start_attempts(self) -> None:
        for request in list(self.unsent):
            if self._first_missing_role(request) is None:
                self._start_attempt(request)

    def _start_attempt(self, request: Request) -> None:
        del self.unsent[request]
        request.tokenizer_id = self._assign_least_loaded("tokenizer")
        needs_detokenizer = "detokenizer" in request.needed_roles
        request.route = Route(
            request_id=request.id,
            attempt=next(self._attempt_ids),
            gateway=self.id,
            detokenizer=self._assign_least_loaded("detokenizer") if needs_detokenizer else "",
            tenant=request.tenant,
            traceparent=request.span.traceparent,
        )
        self._by_attempt[request.route.attempt] = request
        # The defaults are part of the model's digest, so a reply that has begun never goes on under others.
        sampling = request.inputs.sampling.with_defaults(self.sampling_defaults)
        inputs = request.inputs.model_copy(update={"sampling": sampling, "output": list(request.output_token_ids)})
        encode = Encode(route=request.route, request=inputs, recovery_timeout=self._recovery_timeout)
        self._outbox.append((request.tokenizer_id, encode))

    def _assign_least_loaded(self, role: Role) -> str:
        member_ids = [member.id for member in self.cluster.members if member.role == role]
        self._rng.shuffle(member_ids)  # Idle gateways would otherwise all pick the same member.
        member_id = min(member_ids, key=self._num_attempts.__getitem__)
        self._num_attempts[member_id] += 1
        return member_id

    def _release_tokenizer(self, request: Request) -> None:
        if request.tokenizer_id:
            self._num_attempts[request.tokenizer_id] -= 1
            request.tokenizer_id = None

    def _end_attempt(self, request: Request, send_cancel: bool) -> None:
        route = request.route
        if route is None:
            return
        if send_cancel:
            cancel = Cancel(attempt=route.attempt)
            self._outbox.append((HUB, cancel))
            if request.tokenizer_id:  # The attempt may still be in that tokenizer's queue.
                self._outbox.append((request.tokenizer_id, cancel))
        del self._by_attempt[route.attempt]
        self._release_tokenizer(request)
        if route.detokenizer:
            self._num_attempts[route.detokenizer] -= 1
        request.route = None

    def _retry(self, request: Request) -> None:
        request.failed_attempts += 1
        if request.failed_attempts >= MAX_FAILED_ATTEMPTS:
            cause = f"a service was lost in each of {request.failed_attempts} attempts at this request"
            self.fail(request, RequestError(cause, "internal"))
            return
        log.info("recovering", request=request.id, completion_tokens=len(request.output_token_ids))
        self.metrics.recoveries.inc()
        self._end_attempt(request, send_cancel=True)
        self.unsent[request] = None

    def _finish(self, request: Request, num_cached_tokens: int, now: float) -> Usage:
        usage = Usage(
            prompt_tokens=request.num_prompt_tokens or 0,
            completion_tokens=len(request.output_token_ids),
            cached_tokens=num_cached_tokens,
            reasoning_tokens=request.num_reasoning_tokens,
        )
        self.metrics.prompt_tokens.inc(usage.prompt_tokens)
        self.metrics.cached_tokens.inc(num_cached_tokens)
        log.info(
            "finished",
            request=request.id,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            seconds=round(now - request.arrival_time, 3),
        )
        self._close(request, "finished")
        return usage

    def _close(self, request: Request, outcome: str) -> None:
        """`outcome` is "finished", "cancelled" or an error code."""
        del self.requests[request]
        self.unsent.pop(request, None)
        self._deadlines.pop(request, None)
        self.admission.release(request.tenant, request.num_bytes)
        self.metrics.requests.labels(outcome).inc()
        error = None if outcome in ("finished", "cancelled") else outcome
        request.span.end(error, request=request.id, outcome=outcome, completion_tokens=len(request.output_token_ids))
        self._end_attempt(request, send_cancel=outcome != "finished")
