"""The real cores of gateway, scheduler and detokenizer on a simulated bus, with crashes, delays, cancels and resets.

python -m tests.simulation.world FIRST_SEED END_SEED
"""

import inspect
import itertools
import random
import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tests.gateway.fakes import OneBusTable
from tests.simulation.clients import random_clients
from tests.simulation.fakes import FakeTokenBytes, FakeTokenizer, FakeWorker, WorkerCrashError
from tests.simulation.toy_model import WELCOME
from tests.simulation.violations import Fault, ViolationError, require
from tokenbus_common.bus.service_loop import Core
from tokenbus_common.logs import configure_logging
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Capacity, Evict, Hello, MemberInfo, MemberLeft
from tokenbus_common.protocol.operator import ResetCache
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.settings import GatewaySettings, ProcessSettings
from tokenbus_detokenizer.core import Detokenizer
from tokenbus_scheduler.core import Scheduler
from tokenbus_scheduler.sequence import FAIL_AFTER_CRASHES

MAX_EVENTS = 50_000
SECONDS_PER_EVENT = 0.001
SETTLING_ROUNDS_PER_PROCESS = 60
MAX_WORKER_FAILURES = FAIL_AFTER_CRASHES - 1  # One more could rightly end an innocent request.
MAX_OTHER_FAILURES = 8
CRASH_PROBABILITY = 0.7  # That a failure ends the process, and does not merely break its connection.
NOTICE_PROBABILITY = 0.3  # That the hub notices a broken connection when it looks at one.
CANCEL_PROBABILITY = 0.004
CONNECTIONS_PER_HUB_EVENT = 3
GATEWAY_SETTINGS = GatewaySettings(allow_priority=True)


@dataclass(eq=False)
class Connection:
    """Both directions keep their order. A break loses the rest of each, and each end learns of it in its own time."""

    member_id: str
    to_hub: deque = field(default_factory=deque)
    to_member: deque = field(default_factory=deque)
    is_broken: bool = False


@dataclass(eq=False)
class Process:
    role: str
    new_core: Callable[[], Core]
    core: Core | None = None
    connection: Connection | None = None

    def crash(self):
        self.core = None
        self.connection = None


def random_capacity(rng, world_size):
    max_batch_size = rng.randint(1, 8)
    speculative = {"max_draft_tokens": rng.choice([1, 3, 20]), "draft_rows": rng.choice([2, 8, 64])}
    hybrid = {"num_state_slots": max_batch_size + rng.choice([1, 2, 12])}
    features = rng.choice([{}, speculative, hybrid])
    takes_multi_steps = world_size == 1 and features is not hybrid
    if features is not hybrid and rng.random() < 0.5:
        features |= {"sliding_window": rng.choice([1, 5, 16, 17, 32]), "num_window_blocks": rng.choice([4, 5, 8, 16])}
    return Capacity(
        num_blocks=rng.choice([8, 8, 10, 16]),
        max_batch_size=max_batch_size,
        max_batch_tokens=rng.choice([5, 16, 40, 200]),
        num_host_blocks=rng.choice([0, 2, 5, 30]),
        multi_step_seconds=rng.choice([0, 0.1, 1]) if takes_multi_steps else 0,
        **features,
    )


def over_the_wire(message):
    return decode(encode(message))


class World:
    """One run. The seed decides the cluster, the requests, the failures and the order of all events."""

    welcome = WELCOME
    over_the_wire = staticmethod(over_the_wire)

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.coverage = Counter()  # How often each kind of failure, feature and outcome came up.
        self.member_numbers = itertools.count()
        self.connections = []
        self.admitted = {}  # The connections that the hub knows, by member id.
        self.scheduler = self.new_scheduler()
        self.processes = self.random_processes()
        self.clients = self.random_clients()
        # A poisoned request crashes workers by itself, so a run with one has no other failures.
        is_poisoned = any(client.is_poisoned for client in self.clients)
        self.failure_probability = 0 if is_poisoned else self.rng.choice([0, 0.002, 0.02])
        self.failures_left = {"worker": MAX_WORKER_FAILURES, "other": MAX_OTHER_FAILURES}
        self.reset_probability = self.rng.choice([0, 0, 0.005])

    def new_scheduler(self):
        return Scheduler(self.welcome, MemberInfo(role="scheduler", id=HUB, host="here", pid=0))

    def new_worker(self, group, rank, world_size, capacity):
        return FakeWorker(group, rank, world_size, capacity, self.coverage)

    def random_clients(self):
        return random_clients(self.rng)

    def random_processes(self):
        new_cores = {
            "gateway": lambda: OneBusTable(GATEWAY_SETTINGS, random.Random(self.rng.random()), self.now),
            "tokenizer": FakeTokenizer,
            "detokenizer": lambda: Detokenizer(lambda _: FakeTokenBytes()),
        }
        processes = []
        for role, new_core in new_cores.items():
            processes += [Process(role, new_core) for _ in range(self.rng.randint(1, 2))]
        return processes + self.random_workers()

    def random_workers(self):
        processes = []
        for group in range(self.rng.choice([1, 1, 2, 3])):
            world_size = self.rng.choice([1, 1, 2])
            capacity = random_capacity(self.rng, world_size)
            for rank in range(world_size):
                new_worker = partial(self.new_worker, str(group), rank, world_size, capacity)
                processes.append(Process("worker", new_worker))
        return processes

    def run(self):
        """Returns the coverage, or raises ViolationError."""
        for _ in range(MAX_EVENTS):
            self.now += SECONDS_PER_EVENT
            if self.is_finished():
                break
            self.run_event()
        else:
            raise ViolationError(Fault.NEVER_ENDS, f"after {MAX_EVENTS} events")
        for client in self.clients:
            self.check_reply(client)
            self.coverage[client.outcome] += 1
        # The last cancels, and the news of the last crash, have yet to arrive.
        for _ in range(SETTLING_ROUNDS_PER_PROCESS * len(self.processes)):
            if self.is_settled():
                break
            self.run_hub()
            self.run_member()
        self.check_for_leaks()
        return self.coverage

    def is_settled(self):
        """Whether further rounds would change nothing. A world that cannot tell runs them all."""
        return False

    def check_reply(self, client):
        client.check_reply()

    def is_finished(self):
        if not all(client.outcome for client in self.clients):
            return False
        return not any(connection.to_hub or connection.to_member for connection in self.connections)

    def run_event(self):
        if self.rng.random() < self.failure_probability:
            self.inject_failure()
        if self.rng.random() < self.reset_probability:
            self.coverage["reset the cache"] += 1
            self.scheduler.receive("operator", ResetCache(), self.now)
        (run,) = self.rng.choices([self.run_hub, self.run_member, self.run_client], cum_weights=[4, 16, 17])
        run()

    def inject_failure(self):
        victim = self.rng.choice([None, *self.processes])
        role = victim.role if victim else "scheduler"
        kind = "worker" if role == "worker" else "other"
        if not self.failures_left[kind]:
            return
        self.failures_left[kind] -= 1
        self.coverage[f"lost a {role}"] += 1
        if role == "scheduler":
            for connection in self.admitted.values():
                self.break_connection(connection)
            self.scheduler = self.new_scheduler()
            self.admitted = {}
        elif victim.connection:
            self.break_connection(victim.connection)
            if self.rng.random() < CRASH_PROBABILITY:
                self.end_process(victim)

    def end_process(self, process):
        process.crash()

    def break_connection(self, connection):
        connection.is_broken = True
        for messages in (connection.to_hub, connection.to_member):
            for _ in range(self.rng.randint(0, len(messages))):
                messages.pop()

    def run_hub(self):
        num_connections = min(CONNECTIONS_PER_HUB_EVENT, len(self.connections))
        for connection in self.rng.sample(self.connections, num_connections):
            if connection.to_hub:
                receiver, message = connection.to_hub.popleft()
                self.route(connection, receiver, message)
            elif connection.is_broken and self.rng.random() < NOTICE_PROBABILITY:
                self.connections.remove(connection)
                if self.admitted.pop(connection.member_id, None):
                    self.publish(self.scheduler.receive(connection.member_id, MemberLeft(reason="lost"), self.now))
        self.tick_scheduler()

    def tick_scheduler(self):
        groups = [group for group in self.scheduler.membership.groups.values() if group.needs_scheduling]
        running_before = [list(group.running.values()) for group in groups]
        outbox = self.scheduler.tick(self.now)
        events = [message for _, message in outbox if isinstance(message, MetricEvent)]
        preempted_attempts = {event.attempt for event in events if event.event == "preempted"}
        if preempted_attempts:
            for running in running_before:
                self.check_preemption(running, preempted_attempts)
        self.publish(outbox)

    def check_preemption(self, running, preempted_attempts):
        """`running` has a group's sequences from before the tick, in the order of their admission."""
        victims = [sequence for sequence in running if sequence.attempt in preempted_attempts]
        spared = [sequence for sequence in running if sequence not in victims]
        for victim, other in itertools.product(victims, spared):
            is_in_order = victim.sampling.priority >= other.sampling.priority
            require(is_in_order, Fault.WRONG_VICTIM, f"priority {other.sampling.priority} was spared")
            if running.index(victim) < running.index(other):
                self.coverage["preempted by priority"] += 1

    def route(self, connection, receiver, message):
        if isinstance(message, Hello):
            self.admitted[connection.member_id] = connection
        if connection.member_id not in self.admitted:
            return
        if receiver == HUB:
            self.publish(self.scheduler.receive(connection.member_id, message, self.now))
        else:
            self.publish([(receiver, message)])

    def publish(self, outbox):
        for receiver, message in outbox:
            connection = self.admitted.get(receiver)
            if connection and not connection.is_broken:
                connection.to_member.append(self.over_the_wire(message))
            if isinstance(message, Evict):
                self.admitted.pop(receiver, None)

    def choose_process(self):
        return self.rng.choice(self.processes)

    def run_member(self):
        process = self.choose_process()
        connection = process.connection
        if connection is None:
            self.connect(process)
            return
        message = connection.to_member.popleft() if connection.to_member else None
        notices_break = connection.is_broken and message is None
        if notices_break or isinstance(message, Evict):
            self.disconnect(process)
            return
        try:
            if message:
                self.send(connection, process.core.receive(HUB, message, self.now))
            self.send(connection, process.core.tick(self.now))
        except WorkerCrashError:
            self.break_connection(connection)
            self.end_process(process)

    def send(self, connection, outbox):
        if not connection.is_broken:
            connection.to_hub.extend((receiver, self.over_the_wire(sent)) for receiver, sent in outbox)

    def connect(self, process):
        if process.core is None:
            process.core = process.new_core()
        process.connection = Connection(f"{process.role}-{next(self.member_numbers)}")
        process.connection.to_hub.append((HUB, Hello(protocol=PROTOCOL, role=process.role, host="here", pid=0)))
        self.connections.append(process.connection)

    def disconnect(self, process):
        process.connection.is_broken = True
        process.connection.to_member.clear()
        process.connection = None
        process.core.reset(self.now)

    def run_client(self):
        client = self.rng.choice(self.clients)
        gateways = self.cores("gateway")
        if not client.is_active or not gateways:
            return
        if client.gateway not in gateways:
            self.open_request(client, self.rng.choice(gateways))
        elif self.rng.random() < CANCEL_PROBABILITY:
            client.cancel()

    def open_request(self, client, gateway):
        client.send(gateway, self.now)

    def cores(self, role):
        return [process.core for process in self.processes if process.role == role and process.core is not None]

    def check_for_leaks(self):
        require(not self.scheduler.sequences, Fault.LEAKED_REQUEST, "the scheduler")
        require(not self.scheduler.sequences.queue.num_bytes, Fault.LEAKED_REQUEST, "the waiting queue's bytes")
        for gateway in self.cores("gateway"):
            require(not gateway.requests, Fault.LEAKED_REQUEST, "a gateway")
        for detokenizer in self.cores("detokenizer"):
            require(not detokenizer.replies, Fault.LEAKED_REQUEST, "a detokenizer")
        for group in self.scheduler.membership.groups.values():
            require(not group.running and not group.waiting, Fault.LEAKED_REQUEST, "a group")
            require(not group.pool.usage().used, Fault.LEAKED_BLOCKS, "on the device")
            require(not group.cache.tiers.host.usage().used, Fault.LEAKED_BLOCKS, "on the host")
            if window_cache := group.cache.window_cache:
                require(not window_cache.pool.usage().used, Fault.LEAKED_BLOCKS, "in the window's pool")
                require(not window_cache.tiers.host.usage().used, Fault.LEAKED_BLOCKS, "on the host")
            if group.cache.state_cache:
                require(not group.cache.state_cache.pool.usage().used, Fault.LEAKED_BLOCKS, "in the state cache")


def simulate(seeds, world_class=World):
    """Returns the coverage of all the runs. An exception keeps its type, and gets a note of how to repeat it."""
    configure_logging("simulation", ProcessSettings(log_level="error"))
    coverage = Counter()
    for seed in seeds:
        try:
            coverage += world_class(seed).run()
        except Exception as error:
            module = inspect.getmodule(world_class).__spec__.name
            error.add_note(f"seed {seed} fails: python -m {module} {seed} {seed + 1}")
            raise
    return coverage


if __name__ == "__main__":
    print(dict(simulate(range(*map(int, sys.argv[1:])))))
