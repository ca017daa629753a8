"""A scheduler with workers that can exchange blocks. Each answers its steps and fetches only when the test says so."""

from collections import defaultdict

from tests.scheduler.driver import Driver
from tokenbus_common.protocol.control import Capacity, Ready
from tokenbus_common.protocol.kv_transfer import FetchDone
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.protocol.steps import Step
from tokenbus_worker.kv_transfer.mirror import CacheMirror

PROMPT = list(range(100, 100 + 161))  # Ten blocks, and the token that is always computed.


class Fleet(Driver):
    def __init__(self, **options):
        super().__init__(**options)
        self.mirrors = {}
        self.steps = defaultdict(list)  # By worker: those with a batch that it has not answered.
        self.admitted = defaultdict(list)  # By worker: where each of its sequences began to compute.
        self.fetches = defaultdict(list)  # By worker: those that it has not answered.
        self.cancelled_ids = []
        self._num_uncomputed = {}

    def join(self, name, mirror=None, phase="both", kv_format="same", **capacity):
        self.mirrors[name] = mirror or CacheMirror()
        self.register_rank(name, phase=phase, kv_format=kv_format, transfer_address=f"at-{name}")
        defaults = {"num_blocks": 50, "max_batch_size": 8, "max_batch_tokens": 64, "block_bytes": 1 << 20}
        inventory = self.mirrors[name].inventory(has_disk=True)
        self.send(name, Ready(capacity=Capacity(**defaults | capacity), inventory=inventory))
        return self

    def deliver(self):
        for name, mirror in self.mirrors.items():
            for step in self.take(Step, name):
                mirror.receive_step(step.cache_update)
                mirror.finish_step()
                self.admitted[name] += [new.num_computed_tokens for new in step.new_sequences]
                if step.sequence_ids:
                    self.steps[name].append(step)
                if step.cache_update:
                    self.fetches[name] += step.cache_update.fetches
                    self.cancelled_ids += step.cache_update.cancelled_fetch_ids

    def run(self, name, num_steps=1000, seconds_per_step=0.1):
        """Answer the worker's steps, until it has none."""
        self.deliver()
        while self.steps[name] and num_steps:
            num_steps -= 1
            step = self.steps[name].pop(0)
            for new in step.new_sequences:
                self._num_uncomputed[name, new.sequence_id] = len(new.token_ids) - new.num_computed_tokens
            for sequence_id, num_tokens in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
                self._num_uncomputed[name, sequence_id] -= num_tokens
            self.now += seconds_per_step
            self.complete_step([each for each in step.sequence_ids if self._num_uncomputed[name, each] <= 0], name)
            self.deliver()

    def answer_fetch(self, name, missing=(), seconds=0.001, failure=None):
        """`missing` has indices into the oldest fetch's blocks. Returns that fetch."""
        self.deliver()
        fetch = self.fetches[name].pop(0)
        hashes = [list(fetch.blocks["full"])[index] for index in missing]
        self.send(name, FetchDone(id=fetch.id, missing={"full": hashes}, seconds=seconds, failure=failure))
        self.deliver()
        return fetch

    def counted(self):
        """The totals of the events that have not been counted yet."""
        events = self.take(MetricEvent)
        names = ("num_peer_blocks", "num_disk_blocks", "num_missed_blocks", "num_tokens")
        return {name: total for name in names if (total := sum(getattr(event, name) for event in events))}

    def num_used_blocks(self):
        return sum(group.pool.usage().used for group in self.scheduler.membership.groups.values())
