"""The scheduler's core: it takes messages and the time, and returns messages.

A request is queued when it arrives. Each tick assigns queued sequences to worker groups and sends the groups their
steps. The results go on to the detokenizers.
"""

import itertools
import math
from collections.abc import Callable

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.errors import ErrorCode, prompt_too_long
from tokenbus_common.fairness import leaves_room_for_others
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import (
    AdaptersChanged,
    ClusterStatus,
    Hello,
    MemberInfo,
    MemberLeft,
    Notice,
    Ready,
    RegisterRank,
    Welcome,
)
from tokenbus_common.protocol.images import ImageEncoded
from tokenbus_common.protocol.kv_transfer import CacheInventory, DiskOpened, Drained, Draining, FetchDone
from tokenbus_common.protocol.operator import CacheReset, ResetCache
from tokenbus_common.protocol.scheduling import Accepted, Cancel, Failed, MetricEvent, Submit
from tokenbus_common.protocol.steps import AdapterLoaded, StepResult
from tokenbus_common.tracing import Span
from tokenbus_scheduler.cluster.membership import Membership, MemberState
from tokenbus_scheduler.cluster.rejoin_wait import RejoinWait
from tokenbus_scheduler.cluster.status import cluster_status
from tokenbus_scheduler.fair_preemption import find_victim
from tokenbus_scheduler.placement import best_group
from tokenbus_scheduler.planner.group import GroupScheduler
from tokenbus_scheduler.sequence import FAIL_AFTER_CRASHES, Sequence
from tokenbus_scheduler.sequence_table import SequenceTable
from tokenbus_scheduler.step_results import process_result
from tokenbus_scheduler.tenant import Resources
from tokenbus_scheduler.transfer.fetcher import Fetcher
from tokenbus_scheduler.transfer.handover import Handover

STATUS_INTERVAL_SECONDS = 0.25  # Between two ClusterStatus messages that differ only in load.
REJOIN_POLL_SECONDS = 0.02
MAX_WAITING_BYTES = 2 << 30  # Of memory, for queued and parked sequences: about 44 million tokens.
RESUMED_STREAM_HEADROOM = 2  # A scheduler that has restarted must also queue all the streams that were running.


class Scheduler(Core):
    """`welcome` is what every member is told when it joins, and `own_info` is the scheduler's entry in the status.

    `store_epoch` is called with the cache's new epoch at every reset.
    """

    def __init__(
        self,
        welcome: Welcome,
        own_info: MemberInfo,
        max_waiting_bytes: int = MAX_WAITING_BYTES,
        store_epoch: Callable[[int], None] = lambda epoch: None,
    ) -> None:
        self.membership = Membership(welcome.model.weights_digest)
        self.sequences = SequenceTable(welcome.model, self.membership.groups, on_empty=self._send_status_at_next_tick)
        self.fetcher = Fetcher(self.membership.groups)
        self._handover = Handover(self.membership.groups, self.sequences, self.fetcher)
        self._rejoin_wait = RejoinWait(self.membership)
        self._is_waiting_for_rejoin = False  # Whether the last tick stopped at a sequence that the wait holds.
        self._cache_epoch = welcome.cache_epoch
        self._store_epoch = store_epoch
        self._welcome = welcome
        self._own_info = own_info
        self._max_waiting_bytes = max_waiting_bytes
        self._arrival_indices = itertools.count()
        self._next_status_time = math.inf
        # Unlike membership.max_seq_len, this counts groups that are lost and may yet come back.
        self._max_seq_len = 0
        self._expects_vision_encoder = False  # It counts lost groups too.
        self._resources = Resources(num_slots=0, num_blocks=0)

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        self._next_status_time = min(self._next_status_time, now + STATUS_INTERVAL_SECONDS)
        match message:
            case StepResult():
                group = self.membership.groups[sender]
                group.update_from_result(message, now)
                return process_result(message, group, self.sequences, self._max_seq_len)
            case Submit():
                return self._on_submit(message, now)
            case Cancel():
                sequence = self.sequences.get(message.attempt)
                return self.sequences.abort(sequence) if sequence else []
            case FetchDone():
                self.fetcher.on_done(sender, message, now)
            case ImageEncoded():
                return self._on_image_encoded(sender, message)
            case DiskOpened():
                self._on_disk_opened(sender, message)
            case Draining():
                return self._on_draining(sender)
            case Hello():
                self._rejoin_wait.note_hello(now)
                self.membership.members[sender] = MemberState(message)
                return [(sender, self._welcome.model_copy(update={"member_id": sender}))]
            case RegisterRank():
                return self.membership.register_rank(sender, message)
            case Ready():
                return self._on_ready(sender, message)
            case MemberLeft():
                return self._on_member_left(sender, message)
            case Notice():  # It also serves the supervisor as a heartbeat, and as a request for the status.
                self.membership.members[sender].notice = message
                return [(sender, self._status())]
            case AdapterLoaded():
                return self._on_adapter_loaded(sender, message)
            case AdaptersChanged():
                return self._on_adapters_changed(message)
            case ResetCache():
                num_blocks = self._reset_cache(epoch=max(self._cache_epoch + 1, message.unix_time))
                log.info("the prefix cache was reset", blocks=num_blocks)
                return [(sender, CacheReset(num_blocks=num_blocks))]
        return []

    def tick(self, now: float) -> Outbox:
        self.fetcher.cancel_overdue(now)
        outbox = self._handover.tick(now)
        outbox += self._assign_queued(now)
        while self.sequences.adapters.serve_waiting():
            outbox += self._assign_queued(now)
        outbox += self.sequences.adapters.take_outbox()
        for group in self.membership.groups.values():
            if group.needs_scheduling:
                outbox += self._schedule_group(group, now)
        outbox += self.fetcher.take_outbox()
        outbox += self._handover.release_drained_groups()
        for sequence in self.sequences.queue.expired(now):
            outbox += self._fail_expired(sequence)
        if now >= self._next_status_time:
            self._next_status_time = math.inf
            status = self._status()
            outbox += [(gateway, status) for gateway in self.membership.ready_ids("gateway")]
        return outbox

    def poll_timeout(self) -> float:
        if self._is_waiting_for_rejoin:
            return REJOIN_POLL_SECONDS
        status_is_pending = self._next_status_time < math.inf
        return STATUS_INTERVAL_SECONDS if status_is_pending else math.inf

    def _on_submit(self, submit: Submit, now: float) -> Outbox:
        route = submit.route
        model = self._welcome.model
        if route.gateway not in self.membership.members or route.detokenizer not in self.membership.members:
            return []  # If the gateway lives, it learns of the lost detokenizer and starts a new attempt.
        if submit.adapter and not self.sequences.adapters.can_serve(submit.adapter):
            return _refuse(submit, "invalid_request", f"the model has no adapter {submit.adapter.name} of that digest")

        sequence = Sequence(submit, next(self._arrival_indices), model, self._max_seq_len, now)
        # A stream that is under way is not refused: it waits for the large group that it ran on.
        is_new = not submit.output_token_ids
        if is_new and 0 < self._max_seq_len < sequence.required_len:
            max_prompt_tokens = max(0, self._max_seq_len - max(1, submit.sampling.min_tokens))
            limit_name = f"beside the shortest reply, in a KV cache of {self._max_seq_len}"
            error = prompt_too_long(sequence.num_prompt_tokens, max_prompt_tokens, limit_name)
            return _refuse(submit, error.code, str(error))
        max_bytes = self._max_waiting_bytes if is_new else RESUMED_STREAM_HEADROOM * self._max_waiting_bytes
        if self.sequences.queue.num_bytes + sequence.num_bytes() > max_bytes:
            return _refuse(submit, "overloaded", f"the waiting queue would pass its limit of {max_bytes} bytes")
        tenant = self.sequences.tenants.get(route.queue_name)
        if is_new and tenant and tenant.name:
            num_free_bytes = max_bytes - self.sequences.queue.num_bytes
            if not leaves_room_for_others(tenant.num_waiting_bytes, sequence.num_bytes(), num_free_bytes):
                return _refuse(submit, "overloaded", "the rest of the waiting queue is kept for other tenants")
        self.sequences.add(sequence)
        return [(route.gateway, Accepted(attempt=route.attempt, num_prompt_tokens=sequence.num_prompt_tokens))]

    def _assign_queued(self, now: float) -> Outbox:
        """Assign sequences to groups in the queue's order, until one has to wait."""
        queue = self.sequences.queue
        adapters = self.sequences.adapters
        outbox: Outbox = []
        self._is_waiting_for_rejoin = False
        while not self._handover.is_waiting_for_room and (sequence := queue.peek(self._resources)):
            if self._rejoin_wait.holds(sequence, now):
                self._is_waiting_for_rejoin = True
                break
            if self._awaits_a_group(sequence):
                queue.pop(sequence)
                adapters.release(sequence)
                queue.park(sequence, now)
                continue
            if self._lacks_vision_encoder(sequence):
                cause = "no worker could load the model's vision encoder for images; its log says why"
                outbox += self.sequences.fail(sequence, "unavailable", cause)
                continue
            if sequence.adapter and not adapters.acquire(sequence):
                adapters.hold(sequence)
                continue
            groups = self.membership.groups.values()
            lenders = self.fetcher.lenders(sequence, now)
            group = adapters.place(sequence, lenders) if sequence.adapter else best_group(sequence, groups, lenders)
            if group:
                queue.pop(sequence)
                self.sequences.assign(sequence, group)
                offer = lenders.best_offer(group, group.waiting[sequence].num_tokens)
                if offer and not sequence.is_isolated:
                    self.fetcher.fetch_prefix(sequence, offer.source, group, now)
            elif not self._preempt_for(sequence, outbox):
                break
        return outbox

    def _awaits_a_group(self, sequence: Sequence) -> bool:
        """Whether no group can take the sequence, but one that can may yet join."""
        if sequence.required_len > self.membership.max_seq_len:
            return True
        # A stream that is under way has run on a group with an encoder, perhaps under an earlier scheduler.
        is_under_way = len(sequence.token_ids) > sequence.num_prompt_tokens
        return self._lacks_vision_encoder(sequence) and (self._expects_vision_encoder or is_under_way)

    def _lacks_vision_encoder(self, sequence: Sequence) -> bool:
        return bool(sequence.images) and not any(group.can_take(sequence) for group in self.membership.groups.values())

    def _preempt_for(self, sequence: Sequence, outbox: Outbox) -> bool:
        """Preempt one sequence of a tenant that is above its share. False if there is none."""
        tenants = self.sequences.tenants
        if len(tenants) == 1:
            return False
        groups = self.sequences.adapters.usable_slots(sequence) if sequence.adapter else self.membership.groups.values()
        found = find_victim(sequence, tenants.values(), groups, self._resources)
        if found is None:
            return False
        victim, group = found
        if victim not in group.waiting:
            outbox.append((victim.route.gateway, MetricEvent(attempt=victim.attempt, event="preempted")))
        group.remove(victim)
        self.sequences.requeue(victim)
        return True

    def _count_resources(self) -> None:
        capacities = [group.capacity for group in self.membership.groups.values()]
        self._resources = Resources(
            num_slots=sum(capacity.max_batch_size for capacity in capacities),
            num_blocks=sum(capacity.num_blocks for capacity in capacities),
        )

    def _schedule_group(self, group: GroupScheduler, now: float) -> Outbox:
        outbox: Outbox = []
        for step in group.next_steps(now):
            outbox += [(member_id, step) for member_id in group.member_ids]
        while group.builder.started:
            sequence = group.builder.started.pop()
            sequence.span.end()
            sequence.span = Span("compute", sequence.route.traceparent)
            started = MetricEvent(attempt=sequence.attempt, event="started", queue_seconds=now - sequence.arrival_time)
            outbox.append((sequence.route.gateway, started))
        while group.builder.recomputing:
            sequence, num_tokens = group.builder.recomputing.pop()
            recomputed = MetricEvent(attempt=sequence.attempt, event="recomputed", num_tokens=num_tokens)
            outbox.append((sequence.route.gateway, recomputed))
        while group.builder.preempted:
            sequence = group.builder.preempted.pop()
            self.sequences.requeue(sequence)
            outbox.append((sequence.route.gateway, MetricEvent(attempt=sequence.attempt, event="preempted")))
        return outbox

    def _fail_expired(self, sequence: Sequence) -> Outbox:
        """The kind of group that the sequence has waited for is no longer expected back."""
        if sequence.required_len > self.membership.max_seq_len:
            self._max_seq_len = self.membership.max_seq_len
            worker = f"worker that can hold {sequence.required_len} tokens"
        else:
            self._expects_vision_encoder = self.membership.has_vision_encoder
            worker = f"worker with a vision encoder and room for {sequence.required_len} tokens"
        cause = f"no {worker} has joined in {sequence.recovery_timeout:g} s"
        return self.sequences.fail(sequence, "unavailable", cause)

    def _on_ready(self, member_id: str, ready: Ready) -> Outbox:
        if joined := self.membership.set_ready(member_id, ready):
            self._restore_cache(*joined)
        hello = self.membership.members[member_id].hello
        if hello.role == "operator":
            return [(member_id, self._status())]
        log.info(f"{hello.role} joined", id=member_id, host=hello.host, pid=hello.pid)
        self._send_status_at_next_tick()
        self._max_seq_len = max(self._max_seq_len, self.membership.max_seq_len)
        self._expects_vision_encoder |= self.membership.has_vision_encoder
        self._count_resources()
        self.sequences.queue.unpark(must_stay=self._awaits_a_group)
        return []

    def _restore_cache(self, group: GroupScheduler, inventories: list[CacheInventory]) -> None:
        latest_epoch = max(inventory.epoch for inventory in inventories)
        if latest_epoch > self._cache_epoch:  # The other groups have missed a reset by an earlier scheduler.
            self._reset_cache(latest_epoch)
        group.cache_sync.restore(inventories, self._cache_epoch)
        group.wake()

    def _on_image_encoded(self, rank_id: str, encoded: ImageEncoded) -> Outbox:
        group = self.membership.group_of(rank_id)
        assert group
        group.wake()
        failed = group.images.on_encoded(rank_id, encoded)
        if failed is None:
            return []
        return self.sequences.fail(failed, "internal", f"an image cannot be encoded: {encoded.failure}")

    def _on_disk_opened(self, rank_id: str, opened: DiskOpened) -> None:
        """A worker sends this only after a step, so its group has formed."""
        group = self.membership.group_of(rank_id)
        assert group
        group.cache_sync.add_disk(opened.inventory)
        group.wake()

    def _on_draining(self, rank_id: str) -> Outbox:
        group = self.membership.group_of(rank_id)
        if group is None:
            return [(rank_id, Drained())]
        if not group.is_draining:
            log.info("a worker group is draining", group=group.name, sequences=len(group.running))
            self.membership.start_draining(group)
            self.fetcher.cancel(lambda copy: copy.target is group)
        return []

    def _on_member_left(self, member_id: str, left: MemberLeft) -> Outbox:
        role = self.membership.members[member_id].hello.role
        lost_group, outbox = self.membership.remove(member_id)
        if role == "operator":
            return []
        write_log = log.info if left.graceful else log.warning
        write_log(f"{role} left", id=member_id, cause=left.reason)
        self._send_status_at_next_tick()
        if lost_group:
            self.sequences.adapters.remove_group(lost_group)
            self.fetcher.remove_group(lost_group)
            self._handover.remove_group(lost_group)
            self._count_resources()
            outbox += self._recover_sequences(lost_group, crashed=not left.graceful)
        return outbox + self.sequences.abort_routed_through(member_id)

    def _recover_sequences(self, lost_group: GroupScheduler, crashed: bool) -> Outbox:
        """Queue a lost group's sequences again, and fail those that were in flight in too many crashes."""
        if crashed:
            for sequence in lost_group.sequences_in_flight():
                sequence.crash_count += 1
        outbox: Outbox = []
        for sequence in [*lost_group.running.values(), *lost_group.waiting]:
            self.sequences.requeue(sequence)
            outbox.append((sequence.route.gateway, MetricEvent(attempt=sequence.attempt, event="recovered")))
            if sequence.crash_count >= FAIL_AFTER_CRASHES:
                cause = f"a worker failed {FAIL_AFTER_CRASHES} times on this request"
                outbox += self.sequences.fail(sequence, "internal", cause)
        return outbox

    def _on_adapter_loaded(self, rank_id: str, loaded: AdapterLoaded) -> Outbox:
        outbox: Outbox = []
        for sequence, cause in self.sequences.adapters.on_loaded(rank_id, loaded):
            outbox += self.sequences.fail(sequence, "unavailable", cause)
        return outbox

    def _on_adapters_changed(self, changed: AdaptersChanged) -> Outbox:
        """Only gateways need the list, since a request carries its adapter. One that is still joining is told too."""
        if changed.adapters == self._welcome.model.adapters:
            return []
        log.info("the adapters have changed", adapters=",".join(adapter.name for adapter in changed.adapters))
        model = self._welcome.model.model_copy(update={"adapters": changed.adapters})
        self._welcome = self._welcome.model_copy(update={"model": model})
        members = self.membership.members
        return [(member_id, changed) for member_id, state in members.items() if state.hello.role == "gateway"]

    def _reset_cache(self, epoch: int) -> int:
        """Returns how many blocks were cached."""
        self._cache_epoch = epoch
        self._store_epoch(epoch)
        self.fetcher.cancel(lambda copy: True)
        return sum(group.reset_prefix_cache(epoch) for group in self.membership.groups.values())

    def _status(self) -> ClusterStatus:
        return cluster_status(self._own_info, self.membership, len(self.sequences), self.sequences.load)

    def _send_status_at_next_tick(self) -> None:
        self._next_status_time = 0.0


def _refuse(submit: Submit, code: ErrorCode, cause: str) -> Outbox:
    return [(submit.route.gateway, Failed(attempt=submit.route.attempt, code=code, message=cause))]
