"""Tenants on the real cores of gateway, scheduler and detokenizer, with time counted in the worker's steps."""

import math
import random
from collections import Counter, deque

import pytest

from tests.gateway.fakes import OneBusTable
from tests.simulation.clients import Client
from tests.simulation.fakes import FakeTokenBytes, FakeTokenizer, FakeWorker
from tests.simulation.toy_model import WELCOME
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Capacity, Hello, MemberInfo
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams
from tokenbus_common.protocol.scheduling import MetricEvent
from tokenbus_common.settings import GatewaySettings, TenantSettings
from tokenbus_detokenizer.core import Detokenizer
from tokenbus_gateway.request import Caller
from tokenbus_scheduler.core import Scheduler

BATCH_SIZE = 8
BATCH_TOKENS = 40
# Two steps are in flight, one may go to a chunk of the other tenant's, and one admits nothing after a preemption.
FIXED_STEPS = 4
MAX_STEPS = 20_000
# What the heavy tenant uses up: (KV blocks, prompt length, max_tokens).
LOADS = {"slots": (400, 8, 200), "blocks": (48, 130, 60), "prefill": (800, 190, 1)}
WEIGHTS = [(1, 1), (3, 1), (1, 4)]  # (heavy, light)


class Cluster:
    """Every message arrives at once, and the worker computes one step at a time. With no weights, fairness is off."""

    def __init__(self, seed, capacity, weights):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.clients = []
        self.num_preemptions = 0
        self.gateway = OneBusTable(GatewaySettings(allow_priority=True), random.Random(seed), 0)
        tenants = {name: TenantSettings(weight=weight) for name, weight in weights.items()}
        self.gateway.apply(self.gateway.plan.model_copy(update={"tenants": tenants}), 0)
        self.scheduler = Scheduler(WELCOME, MemberInfo(role="scheduler", id=HUB, host="", pid=0))
        self.worker = FakeWorker("0", 0, 1, capacity, Counter())
        self.cores = {
            HUB: self.scheduler,
            "gateway": self.gateway,
            "tokenizer": FakeTokenizer(),
            "detokenizer": Detokenizer(lambda _: FakeTokenBytes()),
            "worker": self.worker,
        }
        for role in list(self.cores)[1:]:
            self.deliver(role, [(HUB, Hello(protocol=PROTOCOL, role=role, host="", pid=0))])

    def deliver(self, sender, outbox):
        mail = deque((sender, receiver, message) for receiver, message in outbox)
        while True:
            while mail:
                sender, receiver, message = mail.popleft()
                self.num_preemptions += isinstance(message, MetricEvent) and message.event == "preempted"
                replies = self.cores[receiver].receive(sender, decode(encode(message)), self.now)
                mail += [(receiver, *reply) for reply in replies]
            for name in (HUB, "gateway", "detokenizer"):
                mail += [(name, *sent) for sent in self.cores[name].tick(self.now)]
            if not mail:
                return

    def send(self, tenant, num_prompt_tokens, max_tokens, priority=0):
        sampling = SamplingParams(max_tokens=max_tokens, seed=self.rng.randrange(3), priority=priority)
        client = Client(InferenceRequest(prompt=self.rng.choices(range(1, 90), k=num_prompt_tokens), sampling=sampling))
        client.gateway = self.gateway
        client.handle = self.gateway.open(client.request, client.on_output, self.now, Caller(tenant))
        self.clients.append(client)
        return client

    def run(self, until=lambda: False, max_steps=MAX_STEPS):
        """Returns the number of steps."""
        self.deliver("gateway", [])
        for num_steps in range(max_steps):
            if until():
                return num_steps
            self.now += 0.001
            self.deliver("worker", self.worker.tick(self.now))
            self.check_usage()
        return max_steps

    def check_usage(self):
        (group,) = self.scheduler.membership.groups.values()
        for tenant in self.scheduler.sequences.tenants.values():
            lengths = [
                len(held.token_ids) for held in [*group.running.values(), *group.waiting] if held.tenant is tenant
            ]
            assert tenant.num_slots == len(lengths)
            assert tenant.num_blocks == sum(math.ceil(length / 16) for length in lengths)

    def check_texts(self):
        """Cancels what is open, and compares what each client has got with the toy model's own reply."""
        for client in self.clients:
            if not client.outcome:
                client.cancel()
            if client.token_ids or client.outcome != "cancelled":
                client.check_reply()
        self.deliver("gateway", [])
        assert not self.scheduler.sequences.tenants


def capacity_with(num_blocks, **features):
    return Capacity(
        **{"max_batch_size": BATCH_SIZE, "max_batch_tokens": BATCH_TOKENS} | features, num_blocks=num_blocks
    )


def first_token_delay(seed, load, weights, num_queued, is_fair=True):
    """Returns the steps to the light tenant's first token, up to one more than the bound, and the bound."""
    num_blocks, heavy_prompt, heavy_max_tokens = LOADS[load]
    heavy_weight, light_weight = weights
    tenants = {"heavy": heavy_weight, "light": light_weight} if is_fair else {}
    cluster = Cluster(seed, capacity_with(num_blocks), tenants)
    for _ in range(num_queued):
        cluster.send("heavy", heavy_prompt, heavy_max_tokens, priority=cluster.rng.choice([-5, 0]))
    cluster.run(max_steps=cluster.rng.randint(1, 40))

    num_prompt_tokens = cluster.rng.randint(1, 100)
    share = light_weight / (heavy_weight + light_weight)
    bound = FIXED_STEPS + math.ceil(num_prompt_tokens / (share * (BATCH_TOKENS - BATCH_SIZE)))
    light = cluster.send("light", num_prompt_tokens, max_tokens=8, priority=5)
    delay = cluster.run(until=lambda: light.token_ids, max_steps=bound + 1)
    cluster.run(max_steps=20)  # A preempted reply goes on, and its text is checked too.
    cluster.check_texts()
    return delay, bound


@pytest.mark.slow
def test_a_thousand_queued_requests_delay_another_tenant_by_no_more_than_its_share():
    delay, bound = first_token_delay(0, "slots", (1, 1), num_queued=1000)
    assert delay <= bound


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_bound_holds_whatever_is_scarce(load, weights):
    delay, bound = first_token_delay(1, load, weights, num_queued=20)
    assert delay <= bound


@pytest.mark.slow
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_bound_holds_over_seeds(load, weights):
    for seed in range(20):
        delay, bound = first_token_delay(seed, load, weights, num_queued=30 if seed else 1000)
        assert delay <= bound, f"seed {seed}"


@pytest.mark.parametrize("load", LOADS)
def test_the_bound_fails_without_fairness(load):
    delay, bound = first_token_delay(1, load, (1, 1), num_queued=20, is_fair=False)
    assert delay > bound


@pytest.mark.parametrize(
    ("num_blocks", "num_prompt_tokens", "max_tokens"), [(400, 4, 20), (400, 100, 1)], ids=["decode", "prefill"]
)
def test_busy_tenants_are_served_by_their_weights_without_thrashing(num_blocks, num_prompt_tokens, max_tokens):
    cluster = Cluster(0, capacity_with(num_blocks), {"a": 3, "b": 1})
    clients = {}
    for name in "ba":
        clients[name] = [cluster.send(name, num_prompt_tokens, max_tokens) for _ in range(70)]
        cluster.run(max_steps=2)
    cluster.run(max_steps=200)
    num_tokens = {name: sum(len(client.token_ids) for client in clients[name]) for name in clients}
    assert num_tokens["a"] / num_tokens["b"] == pytest.approx(3, rel=0.2)
    assert cluster.num_preemptions <= 6  # the slots that "b" had taken beyond its share
    cluster.check_texts()


def test_priority_orders_the_keys_of_a_server_without_tenants():
    cluster = Cluster(0, capacity_with(400, max_batch_size=1), weights={})
    others = [cluster.send("other key", 4, 2) for _ in range(2)]
    urgent = [cluster.send("key", 4, 2, priority=-1) for _ in range(3)]
    cluster.run(until=lambda: all(client.outcome for client in urgent))
    assert not any(client.token_ids for client in others)


FEATURES = [
    {},
    {"max_draft_tokens": 3, "draft_rows": 8},
    {"multi_step_seconds": 0.1, "num_host_blocks": 5},
    {"num_state_slots": BATCH_SIZE + 2},
    {"sliding_window": 17, "num_window_blocks": 5},
    {"sliding_window": 32, "num_window_blocks": 16},
]


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 120), marks=pytest.mark.slow)], ids=["few", "many"])
def test_every_request_of_every_tenant_ends_with_its_own_text(seeds):
    num_preemptions = 0
    for seed in seeds:
        rng = random.Random(seed)
        sizes = {"max_batch_size": rng.randint(1, BATCH_SIZE), "max_batch_tokens": rng.choice([5, 16, 40])}
        capacity = capacity_with(rng.choice([8, 16, 40]), **sizes, **FEATURES[seed % len(FEATURES)])
        cluster = Cluster(seed, capacity, {name: rng.choice([0.01, 1, 3, 100]) for name in "abc"})
        for _ in range(15):
            cluster.send(rng.choice("aaabc"), rng.randint(1, 60), rng.randint(1, 40), priority=rng.choice([0, 0, 1]))
            cluster.run(max_steps=rng.choice([0, 0, 5]))
        assert cluster.run(until=lambda: not cluster.gateway.requests) < MAX_STEPS, f"seed {seed}"  # noqa: B023
        cluster.check_texts()
        num_preemptions += cluster.num_preemptions
    assert num_preemptions
