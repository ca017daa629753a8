"""The real cores of gateway, scheduler and detokenizer on a simulated bus, with crashes, delays, cancels and resets.

python -m tests.simulation.world FIRST_SEED END_SEED
"""

import itertools
import random
import sys
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.simulation.fakes import ADAPTED, POISON, Crash, FakeTokenizer, FakeWorker, Spelling, expected_reply
from tokenbus_common.errors import RequestError
from tokenbus_common.logs import configure_logging
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Capacity, Evict, Hello, MemberInfo, MemberLeft
from tokenbus_common.protocol.operator import ResetCache
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams
from tokenbus_common.settings import GatewaySettings, ProcessSettings
from tokenbus_detokenizer.core import Detokenizer
from tokenbus_gateway.core import RequestTable
from tokenbus_scheduler.core import Scheduler

MOST_EVENTS = 50_000


@dataclass(eq=False)
class Link:
    """Both directions keep their order. A break loses the rest of each, and each end learns of it in its own time."""

    id: str
    up: deque = field(default_factory=deque)
    down: deque = field(default_factory=deque)
    broken: bool = False


@dataclass(eq=False)
class Process:
    role: str
    new_core: object
    core: object = None
    link: Link | None = None


@dataclass(eq=False)
class Client:
    """As the SDK does, it continues through another gateway when its own is lost."""

    ask: InferenceRequest
    tokens: list = field(default_factory=list)
    text: str = ""
    ends: list = field(default_factory=list)
    table: RequestTable | None = None
    request: object = None
    after: "Client | None" = None  # it starts once that one has ended

    def listen(self, event):
        assert not self.ends, "something came after the end"
        if isinstance(event, RequestError):
            self.ends.append(event.code)
        else:
            self.tokens, self.text = self.tokens + event.token_ids, self.text + event.text
            self.ends += [event.finish_reason] * bool(event.finish_reason)


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.ids, self.seen = 0.0, itertools.count(), Counter()
        self.links, self.admitted = [], {}
        self.scheduler = self.new_scheduler()
        roles = {
            "gateway": lambda: RequestTable(GatewaySettings(), random.Random(rng.random()), self.now),
            "tokenizer": FakeTokenizer,
            "detokenizer": lambda: Detokenizer(lambda _: Spelling()),
        }
        self.processes = [Process(role, new) for role, new in roles.items() for _ in range(rng.randint(1, 2))]
        for group in range(rng.choice([1, 1, 2, 3])):
            capacity, ranks = self.new_capacity(), rng.choice([1, 1, 2])
            for rank in range(ranks):
                place = str(group), rank, ranks, capacity, self.seen
                self.processes.append(Process("worker", lambda place=place: FakeWorker(*place)))
        self.adapters = rng.choice([1, 1, 3])  # counting none as one
        blocks = [rng.choices(range(1, 9), k=16) for _ in range(2)]  # so that like blocks follow unlike ones
        prefixes = [[*itertools.chain(*rng.choices(blocks, k=3))][: rng.choice([0, 16, 33, 48])] for _ in range(3)]
        self.clients = [Client(self.new_ask(rng.choice(prefixes))) for _ in range(rng.randint(1, 10))]
        for earlier in rng.choices(self.clients, k=rng.choice([0, 3, 6])):  # by then their blocks may be on the host
            self.clients.append(Client(self.next_turn(earlier.ask), after=self.clients[-1]))
        # Three strikes on a bystander would rightly end it, so a run has either a poisoned request or few crashes.
        self.poisoned = rng.choice(self.clients) if rng.random() < 0.15 else None
        if self.poisoned:
            self.poisoned.ask.prompt.append(POISON)
        self.faults_left = {"worker": 0 if self.poisoned else 3, "other": 0 if self.poisoned else 8}
        self.fault_rate = rng.choice([0, 0.002, 0.02])
        self.reset_rate = rng.choice([0, 0, 0.005])

    def new_scheduler(self):
        return Scheduler(ADAPTED, MemberInfo(role="scheduler", id=HUB, host="here", pid=0))

    def new_capacity(self):
        rng, batch_size = self.rng, self.rng.randint(1, 8)
        drafts = {"max_draft_tokens": rng.choice([1, 3, 20]), "draft_rows": rng.choice([2, 8, 64])}
        return Capacity(
            num_blocks=rng.choice([8, 8, 10, 16]),
            max_batch_size=batch_size,
            max_batch_tokens=rng.choice([5, 16, 40, 200]),
            num_host_blocks=rng.choice([0, 2, 5, 30]),
            **rng.choice([{}, drafts, {"num_state_slots": batch_size + rng.choice([1, 2, 12])}]),
        )

    def new_ask(self, prefix):
        rng, stops = self.rng, self.rng.choice([[], [], ["b a", "ab a"], ["é"]])
        sampling = SamplingParams(max_tokens=rng.randint(1, 60), seed=rng.randrange(3 * self.adapters), stop=stops)
        return InferenceRequest(
            prompt=prefix + rng.choices(range(1, 3), k=rng.choice([1, 1, 2, 16, 19])), sampling=sampling
        )

    def next_turn(self, ask):
        prompt = (ask.prompt + expected_reply(ask)[0])[:118] + self.rng.choices(range(1, 3), k=self.rng.randint(0, 3))
        return InferenceRequest(
            prompt=prompt, sampling=ask.sampling.model_copy(update={"max_tokens": self.rng.randint(1, 6)})
        )

    def run(self):
        for _ in range(MOST_EVENTS):
            self.now += 0.001
            if all(client.ends for client in self.clients) and not any(each.up or each.down for each in self.links):
                return self.check()
            if self.rng.random() < self.fault_rate:
                self.fault()
            if self.rng.random() < self.reset_rate:
                self.seen["reset"] += 1
                self.scheduler.receive("operator", ResetCache(), self.now)
            self.rng.choices([self.run_hub, self.run_member, self.run_client], [4, 12, 1])[0]()
        raise AssertionError("it never ends")

    def fault(self):
        victim = self.rng.choice([None, *self.processes])
        kind = "worker" if victim and victim.role == "worker" else "other"
        if not self.faults_left[kind]:
            return
        self.faults_left[kind] -= 1
        self.seen[victim.role if victim else "scheduler"] += 1
        if victim is None:
            for link in self.admitted.values():
                self.cut(link)
            self.scheduler, self.admitted = self.new_scheduler(), {}
        elif victim.link:
            self.cut(victim.link)
            if self.rng.random() < 0.7:
                victim.core = victim.link = None

    def cut(self, link):
        link.broken = True
        for messages in (link.up, link.down):
            for _ in range(self.rng.randint(0, len(messages))):
                messages.pop()

    def run_hub(self):
        for link in self.rng.sample(self.links, min(3, len(self.links))):
            if link.up:
                self.route(link, *link.up.popleft())
            elif link.broken and self.rng.random() < 0.3:
                self.links.remove(link)
                if self.admitted.pop(link.id, None):
                    self.publish(self.scheduler.receive(link.id, MemberLeft(reason="lost"), self.now))
        self.publish(self.scheduler.tick(self.now))

    def route(self, link, receiver, message):
        if isinstance(message, Hello):
            self.admitted[link.id] = link
        if link.id in self.admitted:
            self.publish(
                self.scheduler.receive(link.id, message, self.now) if receiver == HUB else [(receiver, message)]
            )

    def publish(self, mail):
        for receiver, message in mail:
            if (link := self.admitted.get(receiver)) and not link.broken:
                link.down.append(decode(encode(message)))
            if isinstance(message, Evict):
                self.admitted.pop(receiver, None)

    def run_member(self):
        process = self.rng.choice(self.processes)
        if process.link is None:
            process.core, process.link = process.core or process.new_core(), Link(f"{process.role}-{next(self.ids)}")
            process.link.up.append((HUB, Hello(protocol=PROTOCOL, role=process.role, host="here", pid=0)))
            self.links.append(process.link)
            return
        link, core = process.link, process.core
        message = link.down.popleft() if link.down else None
        if isinstance(message, Evict) or (link.broken and message is None):
            link.broken, process.link = True, None
            link.down.clear()
            core.reset(self.now)
            return
        try:
            mail = [*(core.receive(HUB, message, self.now) if message else []), *core.tick(self.now)]
        except Crash:
            self.cut(link)
            process.core = process.link = None
        else:
            link.up.extend((receiver, decode(encode(each))) for receiver, each in mail if not link.broken)

    def run_client(self):
        client = self.rng.choice(self.clients)
        tables = [each.core for each in self.processes if each.role == "gateway" and each.core]
        if client.ends or not tables or (client.after and not client.after.ends):
            return
        if client.table not in tables:
            client.table = self.rng.choice(tables)
            ask = client.ask.model_copy(update={"output": client.tokens})
            client.request = client.table.open(ask, client.listen, self.now)
        elif self.rng.random() < 0.004:
            client.table.cancel(client.request)
            client.ends.append("cancelled")

    def check(self):
        for client in self.clients:
            tokens, text, reason = expected_reply(client.ask)
            self.seen[client.ends[0]] += 1
            if client.ends == ["cancelled"]:
                assert tokens[: len(client.tokens)] == client.tokens
                assert text.startswith(client.text)
            elif client is self.poisoned:
                assert (client.ends, client.tokens) == (["internal"], [])
            else:
                assert (client.tokens, client.text, client.ends) == (tokens, text, [reason])
        self.fault_rate = 0
        for _ in range(60 * len(self.processes)):  # for the last cancels, and the news of the last crash
            self.run_hub()
            self.run_member()
        assert not self.scheduler.sequences
        for group in self.scheduler.membership.groups.values():
            assert (group.pool.usage().used, group.running, group.waiting) == (0, {}, {})
            assert group.cache.tiers.host.usage().used == 0
            assert not group.cache.states or group.cache.states.pool.usage().used == 0
        for process in self.processes:
            assert not getattr(process.core, "replies", None)
            assert not getattr(process.core, "requests", None)
        return self.seen


def simulate(seeds):
    """How often each kind of fault and each kind of end came up."""
    configure_logging("simulation", ProcessSettings(log_level="error"))
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed).run()
        except Exception as error:
            raise AssertionError(f"seed {seed} fails: python -m tests.simulation.world {seed} {seed + 1}") from error
    return seen


if __name__ == "__main__":
    print(dict(simulate(range(*map(int, sys.argv[1:])))))
