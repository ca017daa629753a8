"""The scheduler's core: messages and a clock in, messages out. It follows each attempt from its arrival to its end."""

import itertools
import math
from collections import Counter

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import ErrorCode
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Mail, Message
from tokenbus_common.protocol.control import Gone, Hello, Member, Offer, Ready, Roster, Welcome
from tokenbus_common.protocol.operator import CacheReset, ResetCache
from tokenbus_common.protocol.output import Answer, Close
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Failed, Notice, Submit
from tokenbus_common.protocol.steps import StepResult
from tokenbus_common.tracing import Span
from tokenbus_scheduler.cluster.membership import Membership, Seat
from tokenbus_scheduler.cluster.status import draw_roster
from tokenbus_scheduler.output_router import Batches
from tokenbus_scheduler.placement import best_group
from tokenbus_scheduler.planner.group import Group
from tokenbus_scheduler.sequence import ENDED_AT, Sequence
from tokenbus_scheduler.waiting_queue import Line

ROSTER_INTERVAL = 0.25  # seconds between two rosters that differ only in load


class Scheduler(Core):
    """A sequence is in one of three places: the queue, a group, or stranded for want of a group that can hold it."""

    def __init__(self, welcome: Welcome, own: Member) -> None:
        self._welcome, self._own = welcome, own
        self.membership = Membership(welcome.model.weights)
        self.sequences: dict[int, Sequence] = {}  # by attempt
        self._line = Line()
        self._placed: dict[Sequence, Group] = {}
        self._load: Counter[str] = Counter()  # sequences by gateway and by detokenizer
        self._largest = 0  # the longest sequence that a group can hold, counting groups that may yet come back
        self._arrivals = itertools.count()
        self._roster_due = math.inf

    def receive(self, sender: str, message: Message, now: float) -> Mail:
        self._roster_due = min(self._roster_due, now + ROSTER_INTERVAL)
        match message:
            case StepResult():
                return self._take_result(self.membership.groups[sender], message, now)
            case Submit():
                return self._submit(message, now)
            case Cancel() if message.attempt in self.sequences:
                return self._abandon(self.sequences[message.attempt])
            case Hello():
                self.membership.seats[sender] = Seat(message)
                return [(sender, self._welcome.model_copy(update={"member": sender}))]
            case Offer():
                return self.membership.offer(sender, message)
            case Ready():
                return self._set_ready(sender, message)
            case ResetCache():
                blocks = sum(group.reset_cache() for group in self.membership.groups.values())
                log.info("the prefix cache was reset", blocks=blocks)
                return [(sender, CacheReset(blocks=blocks))]
            case Gone():
                return self._lose(sender, message)
        return []

    def tick(self, now: float) -> Mail:
        mail: Mail = []
        self._place(now)
        for group in self.membership.groups.values():
            if group.changed:
                mail += self._plan(group, now)
        for sequence in self._line.expired(now):
            self._largest = self.membership.room
            cause = f"no worker that can hold {sequence.need} tokens has joined in {sequence.patience:g} s"
            mail += self._fail(sequence, "unavailable", cause)
        if now >= self._roster_due:
            self._roster_due = math.inf
            roster = self._roster()
            mail += [(gateway, roster) for gateway in self.membership.ready("gateway")]
        return mail

    def patience(self) -> float:
        return ROSTER_INTERVAL if self._roster_due < math.inf else math.inf

    def _roster(self) -> Roster:
        return draw_roster(self._own, self.membership, len(self.sequences), self._load)

    def _submit(self, submit: Submit, now: float) -> Mail:
        route, model = submit.route, self._welcome.model
        if route.gateway not in self.membership.seats or route.detokenizer not in self.membership.seats:
            return []  # the gateway, if it lives, hears of that and tries again
        if submit.adapter is not None and not 0 <= submit.adapter < len(model.adapters):
            cause = f"the model has no adapter number {submit.adapter}"
            return [(route.gateway, Failed(attempt=route.attempt, code="invalid_request", message=cause))]
        sequence = Sequence(submit, next(self._arrivals), model, now)
        if 0 < self._largest < sequence.need and not submit.output:  # a stream under way waits for its large group
            cause = f"the prompt and its reply need {sequence.need} tokens, and the KV cache holds {self._largest}"
            return [(route.gateway, Failed(attempt=route.attempt, code="invalid_request", message=cause))]
        self.sequences[route.attempt] = sequence
        self._load[route.gateway] += 1
        self._load[route.detokenizer] += 1
        self._enqueue(sequence)
        return [(route.gateway, Accepted(attempt=route.attempt, prompt_tokens=len(submit.prompt)))]

    def _enqueue(self, sequence: Sequence) -> None:
        self._placed.pop(sequence, None)
        self._line.add(sequence)

    def _place(self, now: float) -> None:
        """Give the oldest sequences to the groups where they start soonest, while any group has room."""
        while sequence := self._line.first():
            if sequence.need > self.membership.room:
                self._line.strand(sequence, now)
            elif group := best_group(sequence, self.membership.groups.values()):
                group.place(sequence)
                self._placed[sequence] = group
            else:
                return
            self._line.take_first()

    def _plan(self, group: Group, now: float) -> Mail:
        mail: Mail = [(rank, step) for step in group.steps(now) for rank in group.ranks]
        while group.started:
            mail.append(self._start(group.started.pop(), now))
        while group.preempted:
            self._enqueue(sequence := group.preempted.pop())
            mail.append((sequence.route.gateway, Notice(attempt=sequence.attempt, event="preempted")))
        return mail

    def _start(self, sequence: Sequence, now: float) -> tuple[str, Message]:
        sequence.span.end()
        sequence.span = Span("compute", sequence.route.traceparent)
        return sequence.route.gateway, Notice(attempt=sequence.attempt, event="started", seconds=now - sequence.queued)

    def _take_result(self, group: Group, result: StepResult, now: float) -> Mail:
        group.land(result, now)
        mail, batches = self._take_extras(group, result), Batches(result)
        last_rows = {each: row for row, each in enumerate(result.sequences)} if result.stopped else {}
        stops = {last_rows.get(each) for each in result.stopped}
        running, receivers, attempts = group.running, batches.receivers, batches.attempts
        for row, (sequence_id, token) in enumerate(zip(result.sequences, result.tokens, strict=True)):
            if (sequence := running.get(sequence_id)) is None:
                continue
            receivers[row], attempts[row] = sequence.detokenizer, sequence.attempt
            if len(sequence.tokens) < sequence.quiet_until and row not in stops:
                sequence.tokens.append(token)
                continue
            if not sequence.opened:
                mail.append((sequence.detokenizer, sequence.open()))
            group.extend(sequence, token)
            length = len(sequence.tokens)
            if row in stops or length >= sequence.limit or length >= self._largest:
                batches.ends[row] = "stop" if row in stops else "length"
                mail += self._remove(sequence)
            elif length >= group.max_length:
                group.remove(sequence)
                self._enqueue(sequence)
        return mail + batches.mail()

    def _take_extras(self, group: Group, result: StepResult) -> Mail:
        """What a result has besides tokens."""
        mail: Mail = []
        for sequence_id, scores in result.prompt_scores.items():
            if sequence := group.running.get(sequence_id):
                sequence.prompt_scores += scores
        for sequence_id, vector in result.vectors.items():
            if sequence := group.running.get(sequence_id):
                mail += self._remove(sequence)
                mail.append((sequence.route.gateway, Answer(attempt=sequence.attempt, vector=vector)))
        for sequence_id, cause in result.failures.items():
            if sequence := group.running.get(sequence_id):
                mail += self._fail(sequence, "invalid_request", cause)
        return mail

    def _remove(self, sequence: Sequence) -> Mail:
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
        notice = Notice(attempt=sequence.attempt, event="drafted", drafted=sequence.drafted, accepted=sequence.accepted)
        return [(sequence.route.gateway, notice)]

    def _abandon(self, sequence: Sequence) -> Mail:
        mail = self._remove(sequence)
        return [*mail, (sequence.detokenizer, Close(attempt=sequence.attempt))] if sequence.opened else mail

    def _fail(self, sequence: Sequence, code: ErrorCode, cause: str) -> Mail:
        failed = Failed(attempt=sequence.attempt, code=code, message=cause)
        return [*self._abandon(sequence), (sequence.route.gateway, failed)]

    def _set_ready(self, member: str, ready: Ready) -> Mail:
        self.membership.set_ready(member, ready)
        hello = self.membership.seats[member].hello
        if hello.role == "operator":
            return [(member, self._roster())]
        log.info(f"{hello.role} joined", id=member, host=hello.host, pid=hello.pid)
        self._roster_due = 0.0
        self._largest = max(self._largest, self.membership.room)
        self._line.rescue(self.membership.room)
        return []

    def _lose(self, member: str, gone: Gone) -> Mail:
        role = self.membership.seats[member].hello.role
        if role == "operator":
            self.membership.remove(member)
            return []
        (log.info if gone.orderly else log.warning)(f"{role} left", id=member, cause=gone.reason)
        self._roster_due = 0.0
        group, mail = self.membership.remove(member)
        if group:
            for sequence in () if gone.orderly else group.in_flight():
                sequence.strikes += 1
            for sequence in [*group.running.values(), *group.waiting]:
                self._enqueue(sequence)
                mail.append((sequence.route.gateway, Notice(attempt=sequence.attempt, event="recovered")))
                if sequence.strikes >= ENDED_AT:
                    mail += self._fail(sequence, "internal", f"a worker failed {ENDED_AT} times on this request")
        for sequence in list(self.sequences.values()) if self._load[member] else ():
            if member in (sequence.route.gateway, sequence.detokenizer):
                mail += self._abandon(sequence)
        del self._load[member]
        return mail
