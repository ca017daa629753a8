"""Every open sequence and where it is, from its arrival to its end."""

from collections import Counter
from collections.abc import Callable

from tokenbus_common.errors import ErrorCode
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.output import AbortOutput
from tokenbus_common.protocol.scheduling import Failed, MetricEvent
from tokenbus_scheduler.adapters.scheduler import AdapterScheduler
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import Sequence
from tokenbus_scheduler.tenant import Tenant
from tokenbus_scheduler.waiting_queue import WaitingQueue


class SequenceTable:
    """A sequence is either in the waiting queue or assigned to one group. Ending it removes it from either.

    The methods that end a sequence return the messages that its gateway and its detokenizer must get.
    """

    def __init__(self, model: ModelInfo, groups: dict[str, GroupScheduler], on_empty: Callable[[], None]) -> None:
        self.queue = WaitingQueue()
        self.adapters = AdapterScheduler(model, groups, self.queue)
        self.load: Counter[str] = Counter()  # Open sequences, by the member id of their gateway and detokenizer.
        self.tenants: dict[str, Tenant] = {}  # Those with an open sequence, by name.
        self._by_attempt: dict[int, Sequence] = {}
        self._groups: dict[Sequence, GroupScheduler] = {}
        self._on_empty = on_empty

    def __len__(self) -> int:
        return len(self._by_attempt)

    def get(self, attempt: int) -> Sequence | None:
        return self._by_attempt.get(attempt)

    def add(self, sequence: Sequence) -> None:
        name = sequence.route.queue_name
        if name not in self.tenants:
            self.tenants[name] = Tenant(name)
        sequence.tenant = self.tenants[name]
        sequence.tenant.weight = sequence.route.weight or 1.0  # The latest request has the weight that is in force.
        sequence.tenant.num_open += 1
        self._by_attempt[sequence.attempt] = sequence
        self.load[sequence.route.gateway] += 1
        self.load[sequence.detokenizer] += 1
        self.queue.add(sequence)

    def assign(self, sequence: Sequence, group: GroupScheduler) -> None:
        """Give a group a sequence that has left the queue."""
        group.assign(sequence)
        self._groups[sequence] = group
        sequence.tenant.num_slots += 1
        sequence.tenant.num_blocks += sequence.num_blocks

    def requeue(self, sequence: Sequence) -> None:
        """Take back a sequence whose group has removed it, or is lost."""
        del self._groups[sequence]
        _release_usage(sequence)
        sequence.prompt_logprobs = []  # The next prefill computes them again.
        self.queue.add(sequence)

    def move(self, sequence: Sequence, group: GroupScheduler) -> None:
        """Assign a running sequence to another group, ahead of the queue."""
        self._groups[sequence].remove(sequence)
        sequence.prompt_logprobs = []
        if sequence.adapter:
            self.adapters.move(sequence, group)
        group.assign(sequence)
        self._groups[sequence] = group

    def finish(self, sequence: Sequence) -> Outbox:
        """End a sequence whose detokenizer needs no further message."""
        del self._by_attempt[sequence.attempt]
        self.load[sequence.route.gateway] -= 1
        self.load[sequence.detokenizer] -= 1
        self.adapters.release(sequence)
        group = self._groups.pop(sequence, None)
        if group:
            group.remove(sequence)
            _release_usage(sequence)
        else:
            self.queue.discard(sequence)
        sequence.tenant.num_open -= 1
        if not sequence.tenant.num_open:
            del self.tenants[sequence.tenant.name]
        sequence.span.end(group=group.name if group else "", cached_tokens=sequence.num_cached_tokens or 0)
        if not self._by_attempt:
            self._on_empty()
        if not sequence.num_draft_tokens:
            return []
        drafted = MetricEvent(
            attempt=sequence.attempt,
            event="drafted",
            num_draft_tokens=sequence.num_draft_tokens,
            num_accepted_tokens=sequence.num_accepted_tokens,
        )
        return [(sequence.route.gateway, drafted)]

    def abort(self, sequence: Sequence) -> Outbox:
        """End a sequence before its last token."""
        outbox = self.finish(sequence)
        if sequence.output_started:
            outbox.append((sequence.detokenizer, AbortOutput(attempt=sequence.attempt)))
        return outbox

    def fail(self, sequence: Sequence, code: ErrorCode, cause: str) -> Outbox:
        """Abort a sequence, with an error for its client."""
        outbox = self.abort(sequence)
        outbox.append((sequence.route.gateway, Failed(attempt=sequence.attempt, code=code, message=cause)))
        return outbox

    def abort_routed_through(self, member_id: str) -> Outbox:
        """Abort the sequences whose gateway or detokenizer has left the bus."""
        outbox: Outbox = []
        if self.load[member_id]:
            for sequence in list(self._by_attempt.values()):
                if member_id in (sequence.route.gateway, sequence.detokenizer):
                    outbox += self.abort(sequence)
        del self.load[member_id]
        return outbox


def _release_usage(sequence: Sequence) -> None:
    sequence.tenant.num_slots -= 1
    sequence.tenant.num_blocks -= sequence.num_blocks
