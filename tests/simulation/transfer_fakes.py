"""A worker that keeps its blocks through a lost connection, lends them, fetches them and has a disk.

Its mirror is the real one. Each copy is a generator that stops wherever a thread could be interrupted.
"""

import random
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from tests.simulation import toy_model
from tests.simulation.fakes import GARBAGE_KV, FakeWorker, WorkerCrashError, read, require_valid
from tests.simulation.violations import Fault, require
from tokenbus_common.protocol.control import HUB, InitProcessGroup, Ready
from tokenbus_common.protocol.kv_transfer import DiskOpened, Drained, FetchDone
from tokenbus_common.protocol.steps import BLOCK_SIZE, Step, StepResult
from tokenbus_worker.kv_transfer.mirror import CachedBlock, CacheMirror

MAX_STALLS = 2  # Each keeps a request waiting for thousands of events.


class PeerLostError(Exception):
    pass


@dataclass
class Disk:
    """It outlives its worker's process. A block is (hash, contents), and damage shows as the checksum would show it."""

    epoch: int = 0
    blocks: dict = field(default_factory=dict)  # By (kind, block).


@dataclass
class Network:
    rng: random.Random
    fault_probability: float
    workers: dict = field(default_factory=dict)  # The living ones, by address.
    num_stalls: int = 0

    def has_fault(self):
        return self.rng.random() < self.fault_probability


class TransferWorker(FakeWorker):
    def __init__(self, registration, capacity, coverage, network, disk):
        self.network = network
        self.disk = disk
        self.mirror = CacheMirror()
        self.has_disk = False
        if network.rng.random() < 0.8:
            self.mirror.advance_epoch(disk.epoch)
            self.open_disk()
        self.disk_writes = deque()
        self.memory = None
        super().__init__(registration.group, registration.rank, registration.world_size, capacity, coverage)
        self.registration = registration
        network.workers[registration.transfer_address] = self

    def open_disk(self):
        self.has_disk = True
        for (kind, block), (block_hash, _) in self.disk.blocks.items() if self.disk.epoch == self.mirror.epoch else []:
            self.mirror.add(CachedBlock(kind, "disk", block, block_hash, is_written=True))

    def reset(self, now):
        if self.memory:
            self.run_abandoned_steps()
        super().reset(now)
        self.memory = self.memory or {
            (kind, tier): {} for kind in ("full", "window", "state") for tier in ("device", "host")
        }
        self.device_blocks = self.memory["full", "device"]
        self.host_blocks = self.memory["full", "host"]
        self.window_blocks = self.memory["window", "device"]
        self.host_window_blocks = self.memory["window", "host"]
        self.states = self.memory["state", "device"]
        self.mirror.abandon_steps()
        self.unstarted = deque()
        self.fetches = {}  # By id: None until it starts.
        self.checked_ids = set()
        self.is_drained = False

    @property
    def is_busy(self):
        return bool(self.queued or self.multi_step or self.fetches or self.disk_writes)

    def run_abandoned_steps(self):
        """A device goes on with the steps that were launched, though nobody sees them finish."""
        with suppress(WorkerCrashError):
            while self.queued and not self.multi_step and self.network.rng.random() < 0.5:
                result = StepResult(number=0, sequence_ids=[], token_ids=[], stopped_ids=[])
                self.run_step(self.queued.popleft(), result)

    def receive(self, sender, message, now):
        match message:
            case InitProcessGroup():
                inventory = self.mirror.inventory(has_disk=self.has_disk)
                if any("device" in tiers for tiers in inventory.hashes.values()):
                    self.coverage["joined with a cache"] += 1
                return [(HUB, Ready(capacity=self.capacity, inventory=inventory))]
            case Drained():
                self.is_drained = True
            case Step(cache_update=update):
                for fetch_id in update.cancelled_fetch_ids if update else []:
                    if self.fetches.pop(fetch_id, None):
                        self.coverage["cancelled a fetch"] += 1
                self.unstarted.append(update.fetches if update else [])
                self.fetches |= {fetch.id: None for fetch in self.unstarted[-1]}
                self.mirror.receive_step(update)
        return super().receive(sender, message, now)

    def sample(self, sequence, result):
        """Only rank 0's tokens are seen, so every rank checks that its KV is that of the sequence's tokens."""
        super().sample(sequence, result)
        if self.registration.rank and sequence.admitted_as.sequence_id not in self.checked_ids:
            self.checked_ids.add(sequence.admitted_as.sequence_id)
            kv = toy_model.initial_state(sequence.adapter_digest)
            for position, token_id in enumerate(sequence.token_ids[: sequence.num_computed_tokens]):
                kv = toy_model.compute_kv(kv, token_id)
                is_right = self.block_at(sequence, position)[position % BLOCK_SIZE] == kv
                require(is_right, Fault.WRONG_TOKENS, f"rank {self.registration.rank} has wrong KV at {position}")

    def tick(self, now):
        outbox = []
        if (self.queued or self.multi_step) and self.network.rng.random() < 0.8:
            num_unfinished = len(self.queued) + bool(self.multi_step)
            has_batch = self.multi_step or self.queued[0].sequence_ids
            results = super().tick(now)
            outbox += results if has_batch else []
            if len(self.queued) + bool(self.multi_step) < num_unfinished:
                self.finish_step()
        if not self.has_disk and self.mirror.num_finished_steps and self.network.rng.random() < 0.05:
            self.coverage["opened a disk late"] += 1
            self.open_disk()
            outbox.append((HUB, DiskOpened(inventory=self.mirror.inventory(("disk",), has_disk=True))))
        if self.disk_writes and next(self.disk_writes[0], "done"):
            self.disk_writes.popleft()
        for fetch_id, copying in list(self.fetches.items()):
            if copying and (done := next(copying)):
                del self.fetches[fetch_id]
                outbox.append((HUB, done))
        return outbox

    def finish_step(self):
        if self.has_disk and self.mirror.epoch > self.disk.epoch:
            self.disk.epoch = self.mirror.epoch
            self.disk.blocks.clear()
        if entries := [entry for entry in self.mirror.finish_step() if entry.tier == "disk"]:
            self.disk_writes.append(self.write_to_disk(entries))
        for fetch in self.unstarted.popleft():
            if fetch.id in self.fetches:
                self.fetches[fetch.id] = self.run_fetch(fetch)

    def write_to_disk(self, entries):
        for entry in entries:
            source = self.mirror.find(entry.kind, entry.block_hash)
            if entry.is_current and source and source.tier != "disk":
                contents = yield from self.read_block(source)
                if contents is not None and not self.network.has_fault():
                    self.disk.blocks[entry.kind, entry.block] = (entry.block_hash, contents)

    def read_block(self, entry):
        """Returns None for a block that was overwritten meanwhile."""
        if self.network.rng.random() < 0.3:
            yield
        if entry.tier == "disk":
            block_hash, contents = self.disk.blocks.get((entry.kind, entry.block), (None, None))
            return contents if block_hash == entry.block_hash else None
        contents = read(self.memory[entry.kind, entry.tier], entry.block, "a block that is copied")
        return (contents if entry.kind == "state" else list(contents)) if entry.is_current else None

    def run_fetch(self, fetch):
        """Yields None until it yields the FetchDone."""
        missing = {kind: list(blocks) for kind, blocks in fetch.blocks.items()}
        failure = None
        try:
            for kind, blocks in fetch.blocks.items():
                for block_hash, block in blocks.items():
                    contents = yield from self.take_block(fetch, kind, block_hash)
                    self.fill(kind, block, contents)
                    if contents is not None:
                        missing[kind].remove(block_hash)
                        self.coverage[f"fetched a {kind} block from {'a peer' if fetch.peers else 'disk'}"] += 1
        except PeerLostError:
            self.coverage["lost a peer in mid-copy"] += 1
            failure = "lost"
        yield FetchDone(id=fetch.id, missing=missing, seconds=self.network.rng.choice([0.001, 1]), failure=failure)

    def take_block(self, fetch, kind, block_hash):
        network = self.network
        source = self
        if network.has_fault() and network.num_stalls < MAX_STALLS:
            network.num_stalls += 1
            self.coverage["delayed a copy"] += 1
            for _ in range(network.rng.choice([30, 300, 10**9])):
                yield
        while fetch.peers:
            require(len(fetch.peers) == self.registration.world_size, Fault.WRONG_FORMAT, "it has other ranks")
            source = network.workers.get(fetch.peers[self.registration.rank])
            if source is None or network.has_fault():
                raise PeerLostError
            is_alike = source.registration.kv_format == self.registration.kv_format
            require(is_alike, Fault.WRONG_FORMAT, source.registration.kv_format)
            if source.mirror.can_answer(kind, [block_hash], fetch.num_peer_steps):
                break
            yield
        entry = source.mirror.find(kind, block_hash)
        contents = (yield from source.read_block(entry)) if entry else None
        if contents is not None and network.has_fault():
            self.coverage["damaged a copy"] += 1
            return None
        return contents

    def fill(self, kind, block, contents):
        """A block that does not come is left with garbage, as it may hold anything."""
        capacity = self.capacity
        sizes = {"full": capacity.num_blocks, "window": capacity.num_window_blocks, "state": capacity.num_state_slots}
        require_valid(block < sizes[kind], "a fetch is out of range")
        if kind == "state":
            self.states[block] = GARBAGE_KV if contents is None else contents
        else:
            self.memory[kind, "device"][block] = list(contents or [GARBAGE_KV] * BLOCK_SIZE)
