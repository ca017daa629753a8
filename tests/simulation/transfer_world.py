"""The world with KV transfer: phases, drains and disks, and copies that are lost, delayed and damaged.

python -m tests.simulation.transfer_world FIRST_SEED END_SEED
"""

import sys
from functools import partial

from tests.simulation.transfer_fakes import Disk, Network, TransferWorker
from tests.simulation.violations import Fault, require
from tests.simulation.world import Process, World, random_capacity, simulate
from tokenbus_common.protocol.control import HUB, ClusterStatus, MemberLeft, RegisterRank, Welcome
from tokenbus_common.protocol.kv_transfer import Draining
from tokenbus_common.protocol.output import Output, Tokens
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.protocol.steps import Step, StepResult

MAX_DRAINS = 4
CLOCK_JUMP_SECONDS = 16  # Past a fetch's deadline, and the time for which a failed link is avoided.
CLOCK_JUMP_PROBABILITY = 0.002
MID_COPY_KILL_PROBABILITY = 0.01
IDLE_TICK_PROBABILITY = 0.15
SHARED_MESSAGES = {StepResult, Tokens, Output, MetricEvent, ClusterStatus, Welcome}


class TransferWorld(World):
    def __init__(self, seed):
        super().__init__(seed)
        self.drain_probability = self.rng.choice([0, 0.002, 0.01])
        self.drains_left = MAX_DRAINS
        self.scheduler_has_news = False
        self.draining = {}  # The connection on which each process has sent Draining.

    def random_processes(self):
        """The other world has replicas of the light services, and they would only take time here."""
        processes = super().random_processes()
        light = {process.role: process for process in processes if process.role != "worker"}
        return [*light.values(), *(process for process in processes if process.role == "worker")]

    def random_workers(self):
        rng = self.rng
        self.network = Network(rng, fault_probability=rng.choice([0, 0, 0.01, 0.1]))
        usual_world_size = rng.choice([1, 1, 1, 2])
        model = random_capacity(rng, usual_world_size)
        processes = []
        for group in range(rng.choice([1, 2, 2, 3])):
            is_unlike = group == 2 and rng.random() < 0.5
            world_size = 3 - usual_world_size if is_unlike else usual_world_size
            phase = "both" if is_unlike else rng.choice(["both", "prefill", "decode"])
            capacity = random_capacity(rng, world_size) if is_unlike else model
            num_disk_blocks = rng.choice([0, 0, 3, 40])
            sizes = {
                "num_blocks": rng.choice([8, 10, 16, 30]),
                "num_host_blocks": rng.choice([0, 0, 2, 30]),
                "num_disk_blocks": num_disk_blocks,
                "num_other_disk_blocks": num_disk_blocks and rng.choice([1, 20]),
                "block_bytes": rng.choice([1000, 2 << 20]),
            }
            for rank in range(world_size):
                registration = RegisterRank(
                    group=str(group),
                    rank=rank,
                    world_size=world_size,
                    weights_digest="0",
                    numerics_id=str(world_size),
                    phase=phase,
                    kv_format=str(world_size),
                )
                new_worker = partial(self.start_worker, registration, capacity.model_copy(update=sizes), Disk())
                processes.append(Process("worker", new_worker))
        return processes

    def start_worker(self, registration, capacity, disk):
        address = f"peer-{next(self.member_numbers)}"
        registration = registration.model_copy(update={"transfer_address": address})
        return TransferWorker(registration, capacity, self.coverage, self.network, disk)

    def run_event(self):
        if self.drains_left and self.rng.random() < self.drain_probability:
            self.start_drain()
        copies = self.scheduler.fetcher.copies
        if copies and self.failure_probability and self.rng.random() < MID_COPY_KILL_PROBABILITY:
            self.kill_an_end_of(self.rng.choice(list(copies.values())))
        if copies and self.rng.random() < CLOCK_JUMP_PROBABILITY:
            self.now += CLOCK_JUMP_SECONDS
        super().run_event()

    def workers(self):
        return [process for process in self.processes if process.role == "worker" and process.connection]

    def start_drain(self):
        members = self.scheduler.membership.members
        ready = [each for each in self.workers() if getattr(members.get(each.connection.member_id), "ready", None)]
        if ready:
            process = self.rng.choice(ready)
            self.drains_left -= 1
            self.draining[process] = process.connection
            self.send(process.connection, [(HUB, Draining())])

    def kill_an_end_of(self, copy):
        end = self.rng.choice(["source", "target"])
        victims = [each for each in self.workers() if each.connection.member_id in getattr(copy, end).member_ids]
        if victims and self.failures_left["worker"]:
            self.failures_left["worker"] -= 1
            self.coverage[f"killed a copy's {end}"] += 1
            victim = self.rng.choice(victims)
            self.break_connection(victim.connection)
            self.end_process(victim)

    def end_process(self, process):
        if process.role == "worker":
            del self.network.workers[process.core.registration.transfer_address]
        super().end_process(process)

    def over_the_wire(self, message):
        """The other world packs every message. These are never changed after they are sent, so they can be shared."""
        is_plain_step = type(message) is Step and not (
            message.new_sequences or message.cache_update or message.max_steps > 1
        )
        return message if is_plain_step or type(message) in SHARED_MESSAGES else super().over_the_wire(message)

    def choose_process(self):
        """Seldom one that has nothing to do."""
        for _ in range(3):
            process = super().choose_process()
            if not process.connection or process.connection.to_member or getattr(process.core, "is_busy", False):
                break
        return process

    def run_member(self):
        super().run_member()
        for process, connection in list(self.draining.items()):
            if process.connection is connection and not process.core.is_drained:
                continue
            del self.draining[process]
            if process.connection is connection:
                self.coverage["drained"] += 1
                self.send(connection, [(HUB, MemberLeft(reason="stopped", graceful=True))])
                connection.is_broken = True
                connection.to_member.clear()
                self.end_process(process)

    def route(self, connection, receiver, message):
        super().route(connection, receiver, message)
        self.scheduler_has_news |= receiver == HUB
        if isinstance(message, MemberLeft):
            self.admitted.pop(connection.member_id, None)

    def tick_scheduler(self):
        """A sequence may be preempted here after a less urgent one has been handed over, so victims are not checked."""
        if not self.scheduler_has_news and self.rng.random() > IDLE_TICK_PROBABILITY:
            return
        self.scheduler_has_news = False
        groups = self.scheduler.membership.groups.values()
        before = {sequence: group for group in groups for sequence in group.running.values()}
        outbox = self.scheduler.tick(self.now)
        for group in groups:
            for sequence in group.assigned.fetching:
                if source := before.get(sequence):
                    self.coverage["handed over from " + ("a drain" if source.is_draining else "prefill")] += 1
        self.publish(outbox)

    def is_finished(self):
        return super().is_finished() and not self.scheduler.fetcher.copies and not self.draining

    def is_settled(self):
        connections = [process.connection for process in self.processes]
        if not all(connections) or any(each.is_broken or each.to_hub or each.to_member for each in self.connections):
            return False
        if any(connection.is_broken for connection in connections) or self.scheduler.sequences:
            return False
        groups = self.scheduler.membership.groups.values()
        is_quiet = all(group.is_idle and not group.needs_scheduling for group in groups)
        return is_quiet and not self.scheduler.fetcher.copies and not self.cores("gateway")[0].requests

    def check_for_leaks(self):
        super().check_for_leaks()
        for process in self.workers():
            group = self.scheduler.membership.group_of(process.connection.member_id)
            if group and not process.connection.to_member and not group.needs_scheduling:
                mirrored = process.core.mirror.inventory().hashes
                for kind, tiers in group.cache.kinds.items():
                    for tier, pool in tiers.pools.items():
                        if tier == "disk" and not group.cache.has_disk:
                            continue
                        is_equal = mirrored.get(kind, {}).get(tier, {}) == pool._hash_by_block
                        require(is_equal, Fault.WRONG_MIRROR, f"{kind} blocks on the {tier}")


if __name__ == "__main__":
    print(dict(simulate(range(*map(int, sys.argv[1:])), TransferWorld)))
