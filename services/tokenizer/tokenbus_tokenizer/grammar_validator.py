"""Holds a request back until its grammar has compiled in the sandbox, since a worker compiles it with no protection."""

from collections import Counter, OrderedDict
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import cast

from tokenbus_common.errors import RequestError
from tokenbus_common.fairness import leaves_room_for_others
from tokenbus_common.logs import log
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.codec import InvalidAttemptError, decode, encode
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_tokenizer.grammar_check import load_grammar_check
from tokenbus_tokenizer.reply_grammar import JSON_OBJECT_GRAMMAR
from tokenbus_tokenizer.sandbox.client import Sandbox
from tokenbus_tokenizer.sandbox.job import JobResult, Limits
from tokenbus_tokenizer.sandbox.job_queue import JobQueue

# A worker spends the same time again, between two steps. A call to one of 128 tools with 12 parameters each takes
# 0.2 s. The stack is a quarter of the 8 MiB that Linux gives a worker by default.
COMPILE_LIMITS = Limits(cpu_seconds=0.5, memory_bytes=192 << 20, stack_bytes=2 << 20)
# Most grammars need a few milliseconds. One that needs more than this starts again in a second queue.
FAST_QUEUE_CPU_SECONDS = 0.03
MAX_WAITING_BYTES = 64 << 20  # in the requests that wait for their grammars
MAX_KNOWN_GRAMMARS = 4096  # that are remembered, by their hashes


class GrammarValidator:
    """Requests with the same grammar, such as the `n` choices of one HTTP request, share one job.

    The fork server starts with the first grammar, so a server that sees none saves its start-up time and its memory.
    """

    def __init__(self, files: ModelFiles, model: ModelInfo) -> None:
        self._sandbox = Sandbox(partial(load_grammar_check, files, model))
        self._fast_queue: JobQueue[str] = JobQueue(self._sandbox, max_running=1)
        self._slow_queue: JobQueue[str] = JobQueue(self._sandbox, max_running=1)
        self._is_valid: OrderedDict[bytes, bool] = OrderedDict()  # by hash, least recently used first
        # Each Submit waits in its packed form, whose size is known. The keys are the grammar and then the attempt.
        self._waiting: dict[str, dict[int, bytes]] = {}
        self._grammars: dict[int, str] = {}  # by attempt
        self._routes: dict[int, Route] = {}  # by attempt
        self._num_waiting_bytes: Counter[str] = Counter()  # by tenant

    @property
    def is_busy(self) -> bool:
        return self._fast_queue.is_busy or self._slow_queue.is_busy

    def validate(self, submit: Submit) -> Submit | None:
        """Returns the Submit if its grammar is known to compile, and else queues it for `poll`.

        Raises RequestError if too many bytes are waiting.
        """
        is_valid = self._look_up(submit.grammar) if submit.grammar else True
        if is_valid:
            return submit.model_copy(update={"fallback_grammar": None})
        if is_valid is False and submit.fallback_grammar:
            return self.validate(
                submit.model_copy(update={"grammar": submit.fallback_grammar, "fallback_grammar": None})
            )
        self._enqueue(submit)
        return None

    def _look_up(self, grammar: str) -> bool | None:
        if grammar == JSON_OBJECT_GRAMMAR:  # No part of this grammar comes from the client.
            return True
        grammar_hash = _hash(grammar)
        if grammar_hash in self._is_valid:
            self._is_valid.move_to_end(grammar_hash)
        return self._is_valid.get(grammar_hash)

    def _enqueue(self, submit: Submit) -> None:
        assert submit.grammar
        packed = encode(submit)
        num_free_bytes = MAX_WAITING_BYTES - self._num_waiting_bytes.total()
        if len(packed) > num_free_bytes:
            raise RequestError(
                f"the requests that wait for a grammar are at the limit of {MAX_WAITING_BYTES} bytes", "overloaded"
            )
        route = submit.route
        tenant = route.queue_name
        must_leave_room = tenant and not submit.output_token_ids
        if must_leave_room and not leaves_room_for_others(self._num_waiting_bytes[tenant], len(packed), num_free_bytes):
            raise RequestError("the rest of the queue for grammars is kept for other tenants", "overloaded")
        if submit.grammar not in self._waiting:
            self._waiting[submit.grammar] = {}
            fast_limits = replace(COMPILE_LIMITS, cpu_seconds=FAST_QUEUE_CPU_SECONDS)
            self._fast_queue.submit(submit.grammar, submit.grammar.encode(), fast_limits, tenant, route.weight or 1)
        self._waiting[submit.grammar][submit.route.attempt] = packed
        self._grammars[submit.route.attempt] = submit.grammar
        self._routes[route.attempt] = route
        self._num_waiting_bytes[tenant] += len(packed)

    def cancel(self, attempt: int) -> None:
        if attempt not in self._grammars:
            return
        grammar = self._grammars[attempt]
        self._remove(attempt)
        if grammar not in self._waiting:
            self._fast_queue.cancel(grammar)
            self._slow_queue.cancel(grammar)

    def poll(self) -> dict[int, Submit | RequestError]:
        """The outcome of each attempt whose grammar has been checked."""
        results = self._slow_queue.poll()
        for grammar, result in self._fast_queue.poll().items():
            if result.hit_cpu_limit:
                route = self._routes[next(iter(self._waiting[grammar]))]
                self._slow_queue.submit(grammar, grammar.encode(), COMPILE_LIMITS, route.queue_name, route.weight or 1)
            else:
                results[grammar] = result

        outcomes: dict[int, Submit | RequestError] = {}
        for grammar, result in results.items():
            if not result.was_lost:
                self._remember(grammar, is_valid=_error_in(result) is None)
            for attempt in list(self._waiting[grammar]):
                if outcome := self._outcome_of(self._remove(attempt), result):
                    outcomes[attempt] = outcome
        return outcomes

    def close(self) -> None:
        self._sandbox.close()

    def _outcome_of(self, packed: bytes, result: JobResult) -> Submit | RequestError | None:
        """Of a request whose grammar's job has ended. None if it now waits for its fallback grammar."""
        error = _error_in(result)
        if result.was_lost:  # This is no verdict on the grammar, so it must not loosen a schema.
            return error
        try:
            submit = cast(Submit, decode(packed))
        except InvalidAttemptError as invalid:
            return invalid.to_request_error()
        if error and not submit.fallback_grammar:
            return error
        if error:
            log.warning(
                "the tools' schemas did not compile, so those that are not strict take any arguments",
                request=submit.route.request_id,
                cause="a schema is invalid" if result.succeeded else str(error),
            )
        try:
            return self.validate(submit)
        except RequestError as refusal:  # Its fallback grammar must be queued, and its tenant has no room.
            return refusal

    def _remove(self, attempt: int) -> bytes:
        grammar = self._grammars.pop(attempt)
        packed = self._waiting[grammar].pop(attempt)
        self._num_waiting_bytes[self._routes.pop(attempt).queue_name] -= len(packed)
        if not self._waiting[grammar]:
            del self._waiting[grammar]
        return packed

    def _remember(self, grammar: str, is_valid: bool) -> None:
        self._is_valid[_hash(grammar)] = is_valid
        if len(self._is_valid) > MAX_KNOWN_GRAMMARS:
            self._is_valid.popitem(last=False)


def _error_in(result: JobResult) -> RequestError | None:
    if not result.succeeded:
        return result.error("compiling the schema or grammar")
    if result.output:
        return RequestError(f"the schema or grammar cannot be used: {result.output.decode()}")
    return None


def _hash(grammar: str) -> bytes:
    return sha256(grammar.encode()).digest()
