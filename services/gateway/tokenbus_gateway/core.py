"""The gateway's core: the open requests, each sent again with its tokens so far whenever a service is lost."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, ClusterStatus, Ready, Role, Welcome
from tokenbus_common.protocol.output import DirectResult, Output, OutputExtras
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import DEFAULT_COMPLETION_TOKENS, InferenceRequest
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Encode, Failed, MetricEvent
from tokenbus_common.settings import GatewaySettings
from tokenbus_common.tracing import Span
from tokenbus_gateway.admission import Admission
from tokenbus_gateway.metrics import Metrics
from tokenbus_gateway.output import NO_EXTRA, OutputChunk, Usage

NEEDED: list[Role] = ["scheduler", "tokenizer", "worker", "detokenizer"]
MAX_FAILED_ATTEMPTS = 10


@dataclass(frozen=True)
class Caller:
    tenant: str = ""
    traceparent: str | None = None


ANYONE = Caller()
Listener = Callable[[OutputChunk | RequestError], None]


@dataclass(eq=False)
class Request:
    id: str
    ask: InferenceRequest
    listener: Listener
    tenant: str
    span: Span
    opened: float
    heard: float  # when its last token came
    output: list[int]
    prompt_tokens: int | None = None
    route: Route | None = None  # of the attempt under way
    tokenizer: str | None = None  # until that attempt has reached the scheduler
    reasoning_tokens: int = 0
    failed_attempts: int = 0  # attempts since its last token


class RequestTable(Core):
    def __init__(self, settings: GatewaySettings, rng: random.Random, now: float) -> None:
        self.model: ModelInfo | None = None
        self.cluster = ClusterStatus(members=[])
        self.missing = NEEDED
        self.admission, self.metrics = Admission(settings), Metrics()
        self.requests: dict[Request, None] = {}
        self.id = ""  # on the bus
        self.wake: Callable[[], None] = lambda: None  # asks the shell for a tick
        self._settings, self._rng = settings, rng
        self.unsent: dict[Request, None] = {}
        self._by_attempt: dict[int, Request] = {}
        self._attempts = itertools.count(rng.getrandbits(62))
        self._load: Counter[str] = Counter()  # attempts by tokenizer and detokenizer
        self._deadlines: dict[Request, float] = {}
        self._next_deadline = math.inf  # or earlier
        self._outbox: Outbox = []
        self._missing_since = now

    def open(self, ask: InferenceRequest, listener: Listener, now: float, caller: Caller = ANYONE) -> Request:
        """The listener gets pieces up to one with the usage, or up to one error."""
        try:
            self.admission.check(ask, caller.tenant, self.model)
            adapter = self.model and self.model.adapter_named(ask.model)
        except RequestError as error:
            self.metrics.requests.labels(error.code).inc()
            raise
        seed, most = ask.sampling.seed, ask.sampling.max_tokens
        defaults = {
            "seed": self._rng.getrandbits(63) if seed is None else seed,
            "max_tokens": DEFAULT_COMPLETION_TOKENS if most is None and not ask.chat else most,
        }
        if ask.task == "embed":
            defaults["max_tokens"] = 1
        model = None if self.model and not adapter else ask.model  # it may come back under another name
        ask = ask.model_copy(update={"model": model, "sampling": ask.sampling.model_copy(update=defaults)})
        name, span = f"{self._rng.getrandbits(96):024x}", Span(ask.task, caller.traceparent)
        request = Request(name, ask, listener, caller.tenant, span, now, now, list(ask.output))
        self.requests[request] = self.unsent[request] = None
        self.admission.open[caller.tenant] += 1
        if ask.sampling.deadline:
            self._deadlines[request] = now + ask.sampling.deadline
            self._next_deadline = min(self._next_deadline, self._deadlines[request])
        self.wake()
        return request

    def cancel(self, request: Request) -> None:
        """Does nothing to a request that has ended."""
        if request in self.requests:
            log.info("cancelled", request=request.id, completion_tokens=len(request.output))
            self._close(request, "cancelled")
            self.wake()

    def fail(self, request: Request, error: RequestError) -> None:
        # What is wrong with a request is for its client alone, since a template's complaint may quote the prompt.
        log.info(
            "failed", request=request.id, code=error.code, cause="" if error.code == "invalid_request" else str(error)
        )
        self._close(request, error.code)
        request.listener(error)

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Output():
                self._deliver(message, now)
            case Accepted():
                self._accept(message)
            case MetricEvent() if (
                message.attempt in self._by_attempt or message.event == "drafted"
            ):  # it may trail the end
                self.metrics.note(message)
            case DirectResult() if message.attempt in self._by_attempt:
                self._answer(self._by_attempt[message.attempt], message, now)
            case Failed() if message.attempt in self._by_attempt:
                self.fail(self._by_attempt[message.attempt], RequestError(message.message, message.code))
            case ClusterStatus():
                self._follow(message, now)
            case Welcome():
                for request in [each for each in self.requests if each.output]:
                    if self.model and _identity(self.model, request.ask) != _identity(message.model, request.ask):
                        self.fail(request, RequestError("the server now serves another model", "unavailable"))
                self.model, self.id = message.model, message.member_id
                return [(HUB, Ready())]
        return []

    def tick(self, now: float) -> Outbox:
        patience = self._settings.recovery_timeout
        if not self.missing:
            while self.unsent:
                self._send(next(iter(self.unsent)))
        elif now - self._missing_since > patience:
            error = RequestError(f"waited {patience:g} s for a {self.missing[0]}, and none has joined", "unavailable")
            for request in [each for each in self.requests if now - each.heard > patience]:
                self.fail(request, error)
        if now >= self._next_deadline:
            for request in [each for each, deadline in self._deadlines.items() if now >= deadline]:
                self.fail(
                    request, RequestError(f"the deadline of {request.ask.sampling.deadline:g} s has passed", "deadline")
                )
            self._next_deadline = min(self._deadlines.values(), default=math.inf)
        mail, self._outbox = self._outbox, []
        return mail

    def poll_timeout(self) -> float:
        return 0.05 if self._deadlines else math.inf

    def reset(self, now: float) -> None:
        self._follow(ClusterStatus(members=[]), now)
        self._outbox.clear()

    def _send(self, request: Request) -> None:
        del self.unsent[request]
        request.tokenizer, detokenizer = self._pick("tokenizer"), self._pick("detokenizer")
        request.route = Route(
            request_id=request.id,
            attempt=next(self._attempts),
            gateway=self.id,
            detokenizer=detokenizer,
            tenant=request.tenant,
            traceparent=request.span.traceparent,
        )
        self._by_attempt[request.route.attempt] = request
        ask = request.ask.model_copy(update={"output": list(request.output)})
        encoding = Encode(route=request.route, request=ask, recovery_timeout=self._settings.recovery_timeout)
        self._outbox.append((request.tokenizer, encoding))

    def _pick(self, role: Role) -> str:
        members = [member.id for member in self.cluster.members if member.role == role]
        self._rng.shuffle(members)  # idle gateways would otherwise all pick the same
        chosen = min(members, key=self._load.__getitem__)
        self._load[chosen] += 1
        return chosen

    def _accept(self, accepted: Accepted) -> None:
        if (request := self._by_attempt.get(accepted.attempt)) is None:
            self._outbox.append((HUB, Cancel(attempt=accepted.attempt)))  # its first cancel overtook it
            return
        self._load[request.tokenizer or ""] -= 1
        first, request.prompt_tokens, request.tokenizer = (
            request.prompt_tokens is None,
            accepted.num_prompt_tokens,
            None,
        )
        if first:
            request.listener(OutputChunk())

    def _deliver(self, output: Output, now: float) -> None:
        last_rows = {attempt: row for row, attempt in enumerate(output.attempts)} if output.ends else {}
        delivered = 0
        for row, (attempt, token, text) in enumerate(zip(output.attempts, output.token_ids, output.texts, strict=True)):
            if (request := self._by_attempt.get(attempt)) is None:
                continue  # cancelled since it was accepted, and the scheduler has been told
            piece = OutputChunk(text, [token], output.extras.get(row, NO_EXTRA))
            (self.metrics.token_gap if request.output else self.metrics.first_token).observe(now - request.heard)
            if request.ask.sampling.max_tokens == 0:  # only its prompt's scores were wanted
                piece = OutputChunk(
                    extra=OutputExtras(echo=piece.extra.echo, prompt_logprobs=piece.extra.prompt_logprobs)
                )
            request.output += piece.token_ids
            request.failed_attempts, request.heard, delivered = 0, now, delivered + len(piece.token_ids)
            request.reasoning_tokens += bool(piece.extra.reasoning)
            if (end := output.ends.get(attempt)) and last_rows[attempt] == row:
                piece.finish_reason, piece.at_stop_string = (
                    end.finish_reason if piece.token_ids else "length",
                    end.at_stop_string,
                )
                piece.usage = self._finish(request, end.num_cached_tokens, now)
            request.listener(piece)
        self.metrics.generation_tokens.inc(delivered)

    def _answer(self, request: Request, answer: DirectResult, now: float) -> None:
        usage = self._finish(request, 0, now)
        request.listener(
            OutputChunk(answer.text, answer.token_ids, finish_reason="stop", usage=usage, vector=answer.embedding)
        )

    def _finish(self, request: Request, cached_tokens: int, now: float) -> Usage:
        usage = Usage(request.prompt_tokens or 0, len(request.output), cached_tokens, request.reasoning_tokens)
        self.metrics.prompt_tokens.inc(usage.prompt_tokens)
        self.metrics.cached_tokens.inc(cached_tokens)
        counts = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        log.info("finished", request=request.id, **counts, seconds=round(now - request.opened, 3))
        self._close(request, "finished")
        return usage

    def _follow(self, roster: ClusterStatus, now: float) -> None:
        lost = {member.id for member in self.cluster.members} - {member.id for member in roster.members}
        if not self.missing:
            self._missing_since = now
        self.cluster = roster
        self.missing = [role for role in NEEDED if all(member.role != role for member in roster.members)]
        for request in list(self._by_attempt.values()) if lost else ():
            if request.route and (request.tokenizer in lost or request.route.detokenizer in lost):
                self._retry(request)
        for member in lost:
            del self._load[member]

    def _retry(self, request: Request) -> None:
        request.failed_attempts += 1
        if request.failed_attempts >= MAX_FAILED_ATTEMPTS:
            cause = f"a service was lost in each of {request.failed_attempts} attempts at this request"
            self.fail(request, RequestError(cause, "internal"))
        else:
            log.info("recovering", request=request.id, completion_tokens=len(request.output))
            self.metrics.recoveries.inc()
            self._end_attempt(request, tell_scheduler=True)
            self.unsent[request] = None

    def _close(self, request: Request, outcome: str) -> None:
        del self.requests[request]
        self.unsent.pop(request, None)
        self._deadlines.pop(request, None)
        self.admission.open[request.tenant] -= 1
        self.metrics.requests.labels(outcome).inc()
        error = None if outcome in ("finished", "cancelled") else outcome
        request.span.end(error, request=request.id, outcome=outcome, completion_tokens=len(request.output))
        self._end_attempt(request, tell_scheduler=outcome != "finished")

    def _end_attempt(self, request: Request, tell_scheduler: bool) -> None:
        if route := request.route:
            del self._by_attempt[route.attempt]
            self._load.subtract(filter(None, (request.tokenizer, route.detokenizer)))
            request.route = request.tokenizer = None
            if tell_scheduler:
                self._outbox.append((HUB, Cancel(attempt=route.attempt)))


def _identity(model: ModelInfo, ask: InferenceRequest) -> tuple[object, ...]:
    """What must stay the same for a reply to go on."""
    return model.fingerprint, model.commit, model.weights_digest, model.rope, model.adapter_digest(ask.model)
