"""Edits of the config file under open streams, with the real rollout, gateway, schedulers and detokenizers.

python -m tests.simulation.fleet_world FIRST_SEED END_SEED
"""

import itertools
import random
import sys
from collections import Counter

from tests.simulation.clients import Client
from tests.simulation.fleet_hosts import ABSENT, GOOD_WEIGHTS, TOO_LARGE, Host, Member
from tests.simulation.toy_model import expected_reply
from tests.simulation.violations import Fault, require
from tests.simulation.world import simulate
from tokenbus_cli.fleet.config import FleetConfig, ModelConfig
from tokenbus_common.errors import RequestError
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.control import HUB, SERVICES
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams
from tokenbus_common.settings import BusSettings, ProcessSettings
from tokenbus_gateway.core import RequestTable

SECONDS_PER_ROUND = 0.1
MAX_SETTLING_ROUNDS = 1500
MAX_LAG_SECONDS = 3.0  # between the hosts that read one file
EDITS = ["settings", "settings", "weights", "add", "remove", "rename wrongly", "wrong", "revert"]
MAX_OPEN_REQUESTS = 5


class FleetWorld:
    """One run. The model "still" is never edited, and the others are."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.coverage = Counter()
        self.buses = {}
        self.members = []
        self.clients = []
        self.digests = map(str, itertools.count())
        self.room = rng.choice([2, 100])
        self.keeps_addresses = rng.random() < 0.25
        is_split = rng.random() < 0.5
        self.hosts = [Host(self, {role}) for role in SERVICES] if is_split else [Host(self, set(SERVICES))]
        self.coverage["split" if is_split else "one host"] += 1
        self.history = []
        self.write([self.model_config("still", "0"), self.model_config("a", "0")], max_lag=0)
        self.hosts[0].run(self.now)
        self.gateway = RequestTable(self.plan(), random.Random(seed), self.now)
        self.links = {}

    def model_config(self, name, weights):
        digest = next(self.digests)
        address = name if self.keeps_addresses else f"{name}-{digest}"
        return ModelConfig(name, weights, BusSettings(bus=address), digest)

    def write(self, models, max_lag):
        self.history.append(models)
        for host in self.hosts:
            host.edits.append((self.now + self.rng.uniform(0, max_lag), FleetConfig(models, ProcessSettings())))

    def plan(self):
        return GatewayPlan(models=self.hosts[0].rollout.model_plans())

    def run(self):
        self.settle()
        still = [self.still_processes(host) for host in self.hosts]
        for _ in range(self.rng.randint(1, 3)):
            self.edit()
            for _ in range(self.rng.choice([5, 40, 80])):
                self.run_round(opens_requests=True)
        # The file ends up right, as an operator would mend it.
        models = [self.model_config(m.name, "1") if m.model not in GOOD_WEIGHTS else m for m in self.history[-1]]
        self.write(models[: self.room], MAX_LAG_SECONDS)
        self.settle()
        for client in self.clients:
            self.check(client)
        is_untouched = still == [self.still_processes(host) for host in self.hosts]
        require(is_untouched, Fault.WRONG_END, "a model that no edit named was restarted")
        return self.coverage

    def still_processes(self, host):
        return dict(host.rollout.wanted["still"].generation.processes)

    def edit(self):
        rng = self.rng
        still, *models = self.history[-1]
        kind = rng.choice(EDITS) if models else "add"
        name = f"m{next(self.digests)}"
        if kind == "revert" and len(self.history) > 1:
            models = self.history[-2][1:]
        elif kind == "add" and len(models) + 1 < self.room:
            models.append(self.model_config(name, rng.choice(GOOD_WEIGHTS)))
        elif kind == "remove":
            models.pop()
        elif kind == "rename wrongly":
            models[0] = self.model_config(name, ABSENT)
        else:
            weights = {"weights": rng.choice(GOOD_WEIGHTS), "wrong": rng.choice([ABSENT, TOO_LARGE])}
            models[0] = self.model_config(models[0].name, weights.get(kind, models[0].model))
        self.coverage[kind] += 1
        self.write([still, *models], MAX_LAG_SECONDS)

    def settle(self):
        """Run until every request has ended, and only the file's models have processes."""
        for _ in range(MAX_SETTLING_ROUNDS):
            self.run_round(opens_requests=False)
            stages = [stage for host in self.hosts for stage in host.rollout.stages]
            is_in_force = all(stage.is_wanted and stage.has_served for stage in stages)
            if is_in_force and not any(host.edits for host in self.hosts) and not self.gateway.requests:
                num_models = len(self.history[-1])
                require(len(self.buses) == len(self.links) == num_models, Fault.LEAKED_REQUEST, "a bus")
                return
        require(False, Fault.NEVER_ENDS, "the config never came into force")

    def run_round(self, opens_requests):
        self.now += SECONDS_PER_ROUND
        for host in self.hosts:
            host.run(self.now)
        self.run_gateway()
        for member in [*self.members, *self.links.values()]:
            member.run()
        for bus in list(self.buses.values()):
            bus.send(HUB, bus.scheduler.tick(self.now), self.now)
        if opens_requests and len(self.gateway.requests) < MAX_OPEN_REQUESTS:
            self.open_request()
        stages = [stage for host in self.hosts for stage in host.rollout.stages]
        self.coverage["gave way"] += any(stage.gives_way_to for stage in stages)

    def run_gateway(self):
        gateway = self.gateway
        first_upstreams = {request: request.upstream for request in gateway.requests if request.output_token_ids}
        if (plan := self.plan()) != gateway.plan:
            gateway.apply(plan, self.now)
        gateway.tick(self.now)
        self.coverage["moved"] += sum(request.upstream not in (old, None) for request, old in first_upstreams.items())
        self.coverage["stayed"] += any(upstream.requests for upstream in gateway.catalog.retiring)
        upstreams = gateway.catalog.upstreams
        for upstream in upstreams:
            if upstream not in self.links:
                self.links[upstream] = Member(self, "gateway", upstream, upstream.bus.bus)
        for dropped in [upstream for upstream in self.links if upstream not in upstreams]:
            self.links.pop(dropped).end()

    def open_request(self):
        name = self.rng.choice(self.gateway.plan.models).name
        prompt = self.rng.choices(range(1, 9), k=self.rng.randint(1, 20))
        sampling = SamplingParams(max_tokens=self.rng.randint(1, 30))
        client = Client(InferenceRequest(model=name, prompt=prompt, sampling=sampling))
        try:
            client.send(self.gateway, self.now)
        except RequestError as error:
            client.outcome = error.code
        self.clients.append(client)

    def check(self, client):
        """A reply is wholly that of one of the weights. Only a model that came or went may refuse to begin one."""
        name = client.request.model
        was_always_listed = all(name in [model.name for model in models] for models in self.history)
        if client.outcome == "unavailable" and not client.token_ids and not was_always_listed:
            self.coverage["refused"] += 1
            return
        require(client.outcome in ("stop", "length"), Fault.WRONG_END, f"{client.outcome} from {name}")
        replies = []
        for weights in GOOD_WEIGHTS:
            sampling = client.request.sampling.model_copy(update={"seed": int(weights)})
            reply = expected_reply(client.request.model_copy(update={"sampling": sampling}))
            replies.append((reply.token_ids, reply.text))
        require((client.token_ids, client.text) in replies, Fault.WRONG_TOKENS, f"from {name}")
        self.coverage["answered"] += 1


if __name__ == "__main__":
    print(dict(simulate(range(*map(int, sys.argv[1:])), FleetWorld)))
