"""Simulated buses, and supervisors whose real rollouts start and stop simulated processes on them."""

import itertools
from collections import Counter, deque

from tests.model_info import WELCOME
from tests.simulation.fakes import FakeTokenBytes, FakeTokenizer, FakeWorker
from tests.simulation.world import over_the_wire
from tokenbus_cli.fleet.rollout import Rollout, Stage
from tokenbus_cli.process.child_group import Failure
from tokenbus_common.protocol.control import (
    HUB,
    PIPELINE_ROLES,
    PROTOCOL,
    Capacity,
    ClusterStatus,
    Hello,
    MemberInfo,
    MemberLeft,
    Ready,
    Welcome,
)
from tokenbus_common.protocol.scheduling import Encode
from tokenbus_detokenizer.core import Detokenizer
from tokenbus_scheduler.core import Scheduler

CAPACITY = Capacity(num_blocks=32, max_batch_size=4, max_batch_tokens=16)
MAX_START_SECONDS = 2.0
# The values of a ModelConfig's `model`. Each good one is the seed that gives its replies.
GOOD_WEIGHTS = ["0", "1", "2"]
ABSENT = "absent"  # The scheduler's host cannot read it.
TOO_LARGE = "too large"  # No worker ever has room for it.


class WeightsTokenizer(FakeTokenizer):
    """Makes a reply depend on the bus's weights."""

    def receive(self, sender, message, now):
        if isinstance(message, Welcome):
            self.weights = message.model.fingerprint
        if isinstance(message, Encode):
            sampling = message.request.sampling.model_copy(update={"seed": int(self.weights)})
            message = message.model_copy(update={"request": message.request.model_copy(update={"sampling": sampling})})
        return super().receive(sender, message, now)


class WeightsWorker(FakeWorker):
    """Loads the model of the bus, which at a fixed address may be that of another generation."""

    def receive(self, sender, message, now):
        if isinstance(message, Welcome) and message.model.fingerprint == TOO_LARGE:
            return []
        return super().receive(sender, message, now)


class Bus:
    """A scheduler, and a queue to each of its members."""

    def __init__(self, welcome):
        self.welcome = welcome
        self.scheduler = Scheduler(welcome, MemberInfo(role="scheduler", id=HUB, host="here", pid=0))
        self.inboxes = {}

    def send(self, sender, outbox, now):
        for receiver, message in outbox:
            if receiver == HUB:
                self.send(HUB, self.scheduler.receive(sender, over_the_wire(message), now), now)
            elif receiver in self.inboxes:
                self.inboxes[receiver].append(over_the_wire(message))


class Member:
    """Keeps a core on whichever scheduler has its address."""

    numbers = itertools.count()

    def __init__(self, world, role, core, address):
        self.world = world
        self.role = role
        self.core = core
        self.address = address
        self.bus = None
        self.is_ready = False

    def run(self):
        now = self.world.now
        bus = self.world.buses.get(self.address)
        if bus is not self.bus:
            if self.bus:
                self.core.reset(now)
            self.bus = bus
            if bus:
                self.id = f"{self.role}-{next(self.numbers)}"
                bus.inboxes[self.id] = deque()
                bus.send(self.id, [(HUB, Hello(protocol=PROTOCOL, role=self.role, host="here", pid=0))], now)
        if bus is None:
            return
        inbox = bus.inboxes[self.id]
        for _ in range(self.world.rng.randint(0, len(inbox))):
            outbox = self.core.receive(HUB, inbox.popleft(), now)
            self.is_ready |= any(isinstance(message, Ready) for _, message in outbox)
            bus.send(self.id, outbox, now)
        bus.send(self.id, self.core.tick(now), now)

    def end(self):
        if self.bus:
            del self.bus.inboxes[self.id]
            self.bus.send(self.id, [(HUB, MemberLeft(reason="ended", graceful=True))], self.world.now)


class FakeWatch:
    def __init__(self, world, config):
        self.member = Member(world, "operator", self, config.bus.bus)
        self.digest = config.digest
        self.reset(0)

    def poll(self, notice, now):
        self.notice = notice
        self.member.run()

    def close(self):
        self.member.end()

    def receive(self, sender, message, now):
        if isinstance(message, Welcome) and message.generation == self.digest:
            self.welcome = message
        elif isinstance(message, ClusterStatus):
            self.status = message
        return []

    def tick(self, now):
        return [(HUB, self.notice)] if self.welcome else []

    def reset(self, now):
        self.welcome = None
        self.status = None


class FakeGeneration:
    """Each process takes a random time to start. A worker needs one of the world's units of room."""

    def __init__(self, world, config, roles):
        self.world = world
        self.config = config
        self.bus = config.bus
        self.roles = [role for role in PIPELINE_ROLES if role in roles]
        self.is_remote = not self.roles
        self.held_roles = set()
        self.start_times = {}
        self.processes = {}
        self.worker_failure = None
        self.read()

    @property
    def can_serve(self):
        return all(role in self.processes and getattr(self.processes[role], "is_ready", True) for role in self.roles)

    is_settled = can_serve

    @property
    def failure(self):
        return Failure(self.reading_failure) if self.reading_failure else self.worker_failure

    def has_processes(self, roles):
        return any(role in roles for role in self.start_times)

    def read(self):
        has_scheduler = "scheduler" in self.roles
        self.reading = has_scheduler and self.config.model != ABSENT
        self.reading_failure = "no such model" if has_scheduler and not self.reading else None

    def tick(self):
        world = self.world
        for role in self.roles:
            if role in self.held_roles:
                self.end(role)
                if role == "worker":
                    self.worker_failure = None
            elif role not in self.start_times:
                self.start_times[role] = world.now + world.rng.uniform(0, MAX_START_SECONDS)
            elif role not in self.processes and world.now >= self.start_times[role]:
                self.start(role)

    def start(self, role):
        world = self.world
        config = self.config
        address = config.bus.bus
        if role == "scheduler":
            if self.reading and address not in world.buses:
                model = WELCOME.model.model_copy(update={"name": config.name, "fingerprint": config.model})
                welcome = WELCOME.model_copy(update={"model": model, "generation": config.digest})
                self.processes[role] = world.buses[address] = Bus(welcome)
            return
        if role == "worker":
            if config.model == TOO_LARGE or sum(member.role == "worker" for member in world.members) >= world.room:
                self.worker_failure = Failure("no room", lacks_room=True)
                return
            core = WeightsWorker(f"group-{next(Member.numbers)}", 0, 1, CAPACITY, Counter())
        else:
            core = WeightsTokenizer() if role == "tokenizer" else Detokenizer(lambda _: FakeTokenBytes())
        self.processes[role] = Member(world, role, core, address)
        world.members.append(self.processes[role])

    def end(self, role):
        """Unless the role is held, it starts again."""
        self.start_times.pop(role, None)
        process = self.processes.pop(role, None)
        if isinstance(process, Bus):
            del self.world.buses[self.config.bus.bus]
        elif process:
            process.end()
            self.world.members.remove(process)


class Host:
    """A supervisor, which learns of each edit in its own time."""

    def __init__(self, world, roles):
        self.roles = roles
        self.edits = deque()  # (when it arrives, the config)
        self.rollout = Rollout(lambda config: Stage(FakeGeneration(world, config, roles), FakeWatch(world, config)))

    def run(self, now):
        while self.edits and self.edits[0][0] <= now:
            self.rollout.apply(self.edits.popleft()[1])
        self.rollout.tick(now)
