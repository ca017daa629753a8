"""The gateway's core: the open requests, each sent again with its tokens so far whenever a service is lost."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenbus_common.errors import RequestError
from tokenbus_common.logs import log
from tokenbus_common.messages import (
    HUB,
    Accepted,
    Cancel,
    Encode,
    Failed,
    Mail,
    Message,
    Output,
    Ready,
    Role,
    Roster,
    Route,
    Welcome,
    encode,
)
from tokenbus_common.model_files import ModelCard
from tokenbus_common.request import DEFAULT_COMPLETION_TOKENS, MAX_REQUEST_BYTES, Ask, FinishReason
from tokenbus_common.settings import GatewaySettings
from tokenbus_common.shell import Core

NEEDED: list[Role] = ["scheduler", "tokenizer", "worker", "detokenizer"]
MAX_FRUITLESS_ATTEMPTS = 10


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass
class Piece:
    """The first piece has no tokens, and says that the request has passed every check. The last has the usage."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


Listener = Callable[[Piece | RequestError], None]


@dataclass(eq=False)
class Request:
    id: str
    ask: Ask
    listener: Listener
    opened: float
    heard: float  # when its last token came
    output: list[int]
    prompt_tokens: int | None = None
    route: Route | None = None  # of the attempt under way
    tokenizer: str | None = None  # until that attempt has reached the scheduler
    fruitless: int = 0  # attempts since its last token


class RequestTable(Core):
    def __init__(self, settings: GatewaySettings, rng: random.Random, now: float) -> None:
        self.model: ModelCard | None = None
        self.roster = Roster(members=[])
        self.missing = NEEDED
        self.draining = False
        self.requests: dict[Request, None] = {}
        self.id = ""  # on the bus
        self.wake: Callable[[], None] = lambda: None  # asks the shell for a tick
        self._settings, self._rng = settings, rng
        self.unsent: dict[Request, None] = {}
        self._by_attempt: dict[int, Request] = {}
        self._attempts = itertools.count(rng.getrandbits(62))
        self._load: Counter[str] = Counter()  # attempts by tokenizer and detokenizer
        self._outbox: Mail = []
        self._missing_since = now

    def check_size(self, size: int) -> None:
        """Parsing a request holds every stream up, so its limit follows the context."""
        limit = min(MAX_REQUEST_BYTES, (4 << 20) + 16 * self.model.max_total_tokens if self.model else math.inf)
        if size > limit:
            raise RequestError(f"the request is larger than the limit of {limit} bytes", "too_large")

    def open(self, ask: Ask, listener: Listener, now: float) -> Request:
        """The listener gets pieces up to one with a finish reason, or up to one error."""
        if self.draining:
            raise RequestError("the server is shutting down", "draining")
        if len(self.requests) >= self._settings.max_concurrent_requests:
            raise RequestError(f"{len(self.requests)} requests are open, which is the limit", "overloaded")
        if self.model and isinstance(ask.prompt, list) and len(ask.prompt) > self.model.max_total_tokens:
            raise RequestError(
                f"the prompt has {len(ask.prompt)} tokens; the context has {self.model.max_total_tokens}"
            )
        try:
            encode(ask)
        except UnicodeEncodeError:
            raise RequestError("the request has a lone surrogate, which is no Unicode text") from None
        seed, most = ask.sampling.seed, ask.sampling.max_tokens
        defaults = {
            "seed": self._rng.getrandbits(63) if seed is None else seed,
            "max_tokens": most or (None if ask.messages else DEFAULT_COMPLETION_TOKENS),
        }
        ask = ask.model_copy(update={"sampling": ask.sampling.model_copy(update=defaults)})
        request = Request(f"{self._rng.getrandbits(96):024x}", ask, listener, now, now, list(ask.output))
        self.requests[request] = self.unsent[request] = None
        self.wake()
        return request

    def cancel(self, request: Request) -> None:
        """Does nothing to a request that has ended."""
        if request in self.requests:
            log.info("cancelled", request=request.id, completion_tokens=len(request.output))
            self._close(request, tell_scheduler=True)
            self.wake()

    def fail(self, request: Request, error: RequestError) -> None:
        # What is wrong with a request is for its client alone, since a template's complaint may quote the prompt.
        log.info("failed", request=request.id, code=error.code, cause=error.code != "invalid_request" and str(error))
        self._close(request, tell_scheduler=True)
        request.listener(error)

    def receive(self, sender: str, message: Message, now: float) -> Mail:
        match message:
            case Output():
                self._deliver(message, now)
            case Accepted():
                self._accept(message)
            case Failed() if message.attempt in self._by_attempt:
                self.fail(self._by_attempt[message.attempt], RequestError(message.message, message.code))
            case Roster():
                self._follow(message, now)
            case Welcome():
                if self.model and _identity(self.model) != _identity(message.model):
                    for request in [each for each in self.requests if each.output]:
                        self.fail(request, RequestError("the server now serves another model", "unavailable"))
                self.model, self.id = message.model, message.member
                return [(HUB, Ready())]
        return []

    def tick(self, now: float) -> Mail:
        patience = self._settings.recovery_timeout
        if not self.missing:
            while self.unsent:
                self._send(next(iter(self.unsent)))
        elif now - self._missing_since > patience:
            error = RequestError(f"waited {patience:g} s for a {self.missing[0]}, and none has joined", "unavailable")
            for request in [each for each in self.requests if now - each.heard > patience]:
                self.fail(request, error)
        mail, self._outbox = self._outbox, []
        return mail

    def reset(self, now: float) -> None:
        self._follow(Roster(members=[]), now)
        self._outbox.clear()

    def _send(self, request: Request) -> None:
        del self.unsent[request]
        request.tokenizer, detokenizer = self._pick("tokenizer"), self._pick("detokenizer")
        request.route = Route(
            request=request.id, attempt=next(self._attempts), gateway=self.id, detokenizer=detokenizer
        )
        self._by_attempt[request.route.attempt] = request
        ask = request.ask.model_copy(update={"output": list(request.output)})
        encoding = Encode(route=request.route, ask=ask, patience=self._settings.recovery_timeout)
        self._outbox.append((request.tokenizer, encoding))

    def _pick(self, role: Role) -> str:
        members = [member.id for member in self.roster.members if member.role == role]
        self._rng.shuffle(members)  # idle gateways would otherwise all pick the same
        chosen = min(members, key=self._load.__getitem__)
        self._load[chosen] += 1
        return chosen

    def _accept(self, accepted: Accepted) -> None:
        if (request := self._by_attempt.get(accepted.attempt)) is None:
            self._outbox.append((HUB, Cancel(attempt=accepted.attempt)))  # its first cancel overtook it
            return
        self._load[request.tokenizer or ""] -= 1
        first, request.prompt_tokens, request.tokenizer = request.prompt_tokens is None, accepted.prompt_tokens, None
        if first:
            request.listener(Piece())

    def _deliver(self, output: Output, now: float) -> None:
        last_rows = {attempt: row for row, attempt in enumerate(output.attempts)} if output.ends else {}
        for row, (attempt, token, text) in enumerate(zip(output.attempts, output.tokens, output.texts, strict=True)):
            if (request := self._by_attempt.get(attempt)) is None:
                continue  # cancelled since it was accepted, and the scheduler has been told
            request.output.append(token)
            request.fruitless, request.heard = 0, now
            piece = Piece(text, [token])
            if (end := output.ends.get(attempt)) and last_rows[attempt] == row:
                usage = Usage(request.prompt_tokens or 0, len(request.output), end.cached_tokens)
                piece.finish_reason, piece.usage = end.reason, usage
                seconds = round(now - request.opened, 3)
                log.info("finished", request=request.id, reason=end.reason, **vars(usage), seconds=seconds)
                self._close(request, tell_scheduler=False)
            request.listener(piece)

    def _follow(self, roster: Roster, now: float) -> None:
        lost = {member.id for member in self.roster.members} - {member.id for member in roster.members}
        if not self.missing:
            self._missing_since = now
        self.roster = roster
        self.missing = [role for role in NEEDED if all(member.role != role for member in roster.members)]
        for request in list(self._by_attempt.values()) if lost else ():
            if request.route and (request.tokenizer in lost or request.route.detokenizer in lost):
                self._retry(request)
        for member in lost:
            del self._load[member]

    def _retry(self, request: Request) -> None:
        request.fruitless += 1
        if request.fruitless >= MAX_FRUITLESS_ATTEMPTS:
            cause = f"a service was lost in each of {request.fruitless} attempts at this request"
            self.fail(request, RequestError(cause, "internal"))
        else:
            log.info("recovering", request=request.id, completion_tokens=len(request.output))
            self._end_attempt(request, tell_scheduler=True)
            self.unsent[request] = None

    def _close(self, request: Request, tell_scheduler: bool) -> None:
        del self.requests[request]
        self.unsent.pop(request, None)
        self._end_attempt(request, tell_scheduler)

    def _end_attempt(self, request: Request, tell_scheduler: bool) -> None:
        if route := request.route:
            del self._by_attempt[route.attempt]
            self._load.subtract(filter(None, (request.tokenizer, route.detokenizer)))
            request.route = request.tokenizer = None
            if tell_scheduler:
                self._outbox.append((HUB, Cancel(attempt=route.attempt)))


def _identity(model: ModelCard) -> tuple[str | None, ...]:
    return model.fingerprint, model.commit, model.weights
