"""The scheduler's core: messages and a clock in, messages out. It follows each attempt from its arrival to its end."""

import itertools
import math
from collections import Counter

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import ErrorCode
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import ClusterStatus, Hello, MemberInfo, MemberLeft, Ready, RegisterRank, Welcome
from tokenbus_common.protocol.operator import CacheReset, ResetCache
from tokenbus_common.protocol.output import AbortOutput, DirectResult
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Failed, MetricEvent, Submit
from tokenbus_common.protocol.steps import StepResult
from tokenbus_common.tracing import Span
from tokenbus_scheduler.cluster.membership import Membership, MemberState
from tokenbus_scheduler.cluster.status import draw_roster
from tokenbus_scheduler.output_router import OutputRouter
from tokenbus_scheduler.placement import best_group
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import FAIL_AFTER_CRASHES, Sequence
from tokenbus_scheduler.waiting_queue import WaitingQueue

ROSTER_INTERVAL = 0.25  # seconds between two rosters that differ only in load


class Scheduler(Core):
    """A sequence is in one of three places: the queue, a group, or stranded for want of a group that can hold it."""

    def __init__(self, welcome: Welcome, own: MemberInfo) -> None:
        self._welcome, self._own = welcome, own
        self.membership = Membership(welcome.model.weights_digest)
        self.sequences: dict[int, Sequence] = {}  # by attempt
        self._line = WaitingQueue()
        self._placed: dict[Sequence, GroupScheduler] = {}
        self._load: Counter[str] = Counter()  # sequences by gateway and by detokenizer
        self._largest = 0  # the longest sequence that a group can hold, counting groups that may yet come back
        self._arrivals = itertools.count()
        self._roster_due = math.inf

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        self._roster_due = min(self._roster_due, now + ROSTER_INTERVAL)
        match message:
            case StepResult():
                return self._take_result(self.membership.groups[sender], message, now)
            case Submit():
                return self._submit(message, now)
            case Cancel() if message.attempt in self.sequences:
                return self._abandon(self.sequences[message.attempt])
            case Hello():
                self.membership.members[sender] = MemberState(message)
                return [(sender, self._welcome.model_copy(update={"member_id": sender}))]
            case RegisterRank():
                return self.membership.register_rank(sender, message)
            case Ready():
                return self._set_ready(sender, message)
            case ResetCache():
                blocks = sum(group.reset_cache() for group in self.membership.groups.values())
                log.info("the prefix cache was reset", blocks=blocks)
                return [(sender, CacheReset(num_blocks=blocks))]
            case MemberLeft():
                return self._lose(sender, message)
        return []

    def tick(self, now: float) -> Outbox:
        mail: Outbox = []
        self._place(now)
        for group in self.membership.groups.values():
            if group.changed:
                mail += self._plan(group, now)
        for sequence in self._line.expired(now):
            self._largest = self.membership.max_seq_len
            cause = (
                f"no worker that can hold {sequence.required_len} tokens has joined in {sequence.recovery_timeout:g} s"
            )
            mail += self._fail(sequence, "unavailable", cause)
        if now >= self._roster_due:
            self._roster_due = math.inf
            roster = self._roster()
            mail += [(gateway, roster) for gateway in self.membership.ready("gateway")]
        return mail

    def poll_timeout(self) -> float:
        return ROSTER_INTERVAL if self._roster_due < math.inf else math.inf

    def _roster(self) -> ClusterStatus:
        return draw_roster(self._own, self.membership, len(self.sequences), self._load)

    def _submit(self, submit: Submit, now: float) -> Outbox:
        route, model = submit.route, self._welcome.model
        if route.gateway not in self.membership.members or route.detokenizer not in self.membership.members:
            return []  # the gateway, if it lives, hears of that and tries again
        if submit.adapter_index is not None and not 0 <= submit.adapter_index < len(model.adapters):
            cause = f"the model has no adapter number {submit.adapter_index}"
            return [(route.gateway, Failed(attempt=route.attempt, code="invalid_request", message=cause))]
        sequence = Sequence(submit, next(self._arrivals), model, now)
        if (
            0 < self._largest < sequence.required_len and not submit.output_token_ids
        ):  # a stream under way waits for its large group
            cause = (
                f"the prompt and its reply need {sequence.required_len} tokens, and the KV cache holds {self._largest}"
            )
            return [(route.gateway, Failed(attempt=route.attempt, code="invalid_request", message=cause))]
        self.sequences[route.attempt] = sequence
        self._load[route.gateway] += 1
        self._load[route.detokenizer] += 1
        self._enqueue(sequence)
        return [(route.gateway, Accepted(attempt=route.attempt, num_prompt_tokens=len(submit.prompt_token_ids)))]

    def _enqueue(self, sequence: Sequence) -> None:
        self._placed.pop(sequence, None)
        self._line.add(sequence)

    def _place(self, now: float) -> None:
        """Give the oldest sequences to the groups where they start soonest, while any group has room."""
        while sequence := self._line.first():
            if sequence.required_len > self.membership.max_seq_len:
                self._line.park(sequence, now)
            elif group := best_group(sequence, self.membership.groups.values()):
                group.assign(sequence)
                self._placed[sequence] = group
            else:
                return
            self._line.take_first()

    def _plan(self, group: GroupScheduler, now: float) -> Outbox:
        mail: Outbox = [(rank, step) for step in group.steps(now) for rank in group.ranks]
        while group.started:
            mail.append(self._start(group.started.pop(), now))
        while group.preempted:
            self._enqueue(sequence := group.preempted.pop())
            mail.append((sequence.route.gateway, MetricEvent(attempt=sequence.attempt, event="preempted")))
        return mail

    def _start(self, sequence: Sequence, now: float) -> tuple[str, Message]:
        sequence.span.end()
        sequence.span = Span("compute", sequence.route.traceparent)
        return sequence.route.gateway, MetricEvent(
            attempt=sequence.attempt, event="started", queue_seconds=now - sequence.queued
        )

    def _take_result(self, group: GroupScheduler, result: StepResult, now: float) -> Outbox:
        group.update_from_result(result, now)
        mail, batches = self._take_extras(group, result), OutputRouter(result)
        last_rows = {each: row for row, each in enumerate(result.sequence_ids)} if result.stopped_ids else {}
        stops = {last_rows.get(each) for each in result.stopped_ids}
        running, receivers, attempts = group.running, batches.receivers, batches.attempts
        for row, (sequence_id, token) in enumerate(zip(result.sequence_ids, result.token_ids, strict=True)):
            if (sequence := running.get(sequence_id)) is None:
                continue
            receivers[row], attempts[row] = sequence.detokenizer, sequence.attempt
            if len(sequence.tokens) < sequence.fast_append_until and row not in stops:
                sequence.tokens.append(token)
                continue
            if not sequence.output_started:
                mail.append((sequence.detokenizer, sequence.open()))
            group.extend(sequence, token)
            length = len(sequence.tokens)
            if row in stops or length >= sequence.max_len or length >= self._largest:
                batches.ends[row] = "stop" if row in stops else "length"
                mail += self._remove(sequence)
            elif length >= group.max_seq_len:
                group.remove(sequence)
                self._enqueue(sequence)
        return mail + batches.mail()

    def _take_extras(self, group: GroupScheduler, result: StepResult) -> Outbox:
        """What a result has besides tokens."""
        mail: Outbox = []
        for sequence_id, scores in result.prompt_logprobs.items():
            if sequence := group.running.get(sequence_id):
                sequence.prompt_scores += scores
        for sequence_id, vector in result.embeddings.items():
            if sequence := group.running.get(sequence_id):
                mail += self._remove(sequence)
                mail.append((sequence.route.gateway, DirectResult(attempt=sequence.attempt, embedding=vector)))
        for sequence_id, cause in result.failures.items():
            if sequence := group.running.get(sequence_id):
                mail += self._fail(sequence, "invalid_request", cause)
        return mail

    def _remove(self, sequence: Sequence) -> Outbox:
        del self.sequences[sequence.attempt]
        self._load[sequence.route.gateway] -= 1
        self._load[sequence.detokenizer] -= 1
        self._line.discard(sequence)
        if group := self._placed.pop(sequence, None):
            group.remove(sequence)
        sequence.span.end(group=group.name if group else "", cached_tokens=sequence.cached_tokens or 0)
        if not self.sequences:
            self._roster_due = 0.0
        if not sequence.drafted:
            return []
        notice = MetricEvent(
            attempt=sequence.attempt,
            event="drafted",
            num_draft_tokens=sequence.drafted,
            num_accepted_tokens=sequence.accepted,
        )
        return [(sequence.route.gateway, notice)]

    def _abandon(self, sequence: Sequence) -> Outbox:
        mail = self._remove(sequence)
        return (
            [*mail, (sequence.detokenizer, AbortOutput(attempt=sequence.attempt))] if sequence.output_started else mail
        )

    def _fail(self, sequence: Sequence, code: ErrorCode, cause: str) -> Outbox:
        failed = Failed(attempt=sequence.attempt, code=code, message=cause)
        return [*self._abandon(sequence), (sequence.route.gateway, failed)]

    def _set_ready(self, member: str, ready: Ready) -> Outbox:
        self.membership.set_ready(member, ready)
        hello = self.membership.members[member].hello
        if hello.role == "operator":
            return [(member, self._roster())]
        log.info(f"{hello.role} joined", id=member, host=hello.host, pid=hello.pid)
        self._roster_due = 0.0
        self._largest = max(self._largest, self.membership.max_seq_len)
        self._line.unpark(self.membership.max_seq_len)
        return []

    def _lose(self, member: str, gone: MemberLeft) -> Outbox:
        role = self.membership.members[member].hello.role
        if role == "operator":
            self.membership.remove(member)
            return []
        (log.info if gone.graceful else log.warning)(f"{role} left", id=member, cause=gone.reason)
        self._roster_due = 0.0
        group, mail = self.membership.remove(member)
        if group:
            for sequence in () if gone.graceful else group.in_flight():
                sequence.crash_count += 1
            for sequence in [*group.running.values(), *group.waiting]:
                self._enqueue(sequence)
                mail.append((sequence.route.gateway, MetricEvent(attempt=sequence.attempt, event="recovered")))
                if sequence.crash_count >= FAIL_AFTER_CRASHES:
                    mail += self._fail(
                        sequence, "internal", f"a worker failed {FAIL_AFTER_CRASHES} times on this request"
                    )
        for sequence in list(self.sequences.values()) if self._load[member] else ():
            if member in (sequence.route.gateway, sequence.detokenizer):
                mail += self._abandon(sequence)
        del self._load[member]
        return mail
