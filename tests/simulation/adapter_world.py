"""The simulation with slots for adapters: more adapters than slots, and a list that changes while streams are open.

python -m tests.simulation.adapter_world FIRST_SEED END_SEED
"""

import itertools
import sys
from dataclasses import dataclass

from tests.model_info import with_adapters
from tests.simulation.clients import random_clients
from tests.simulation.fakes import FakeWorker, require_valid
from tests.simulation.toy_model import POISON_TOKEN_ID, expected_reply
from tests.simulation.violations import Fault, require
from tests.simulation.world import World, simulate
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.control import HUB, AdaptersChanged
from tokenbus_common.protocol.steps import AdapterLoaded, LoadAdapter

ADAPTER_NAMES = ["a", "b", "c", "d"]
LOAD_PROGRESS_PROBABILITY = 0.15
KILL_IN_LOAD_PROBABILITY = 0.003


@dataclass(eq=False)
class Load:
    message: LoadAdapter
    num_earlier_steps: int
    is_writing: bool = False


class SlotWorker(FakeWorker):
    """Fills a slot over a random number of ticks, during which the slot holds no adapter."""

    def __init__(self, world, *worker_args):
        self.world = world
        super().__init__(*worker_args, world.coverage)

    def reset(self, now):
        super().reset(now)
        self.loads = []

    def receive(self, sender, message, now):
        if not isinstance(message, LoadAdapter):
            return super().receive(sender, message, now)
        require_valid(message.slot < self.world.num_slots, "an adapter's slot is out of range")
        require_valid(all(load.message.slot != message.slot for load in self.loads), "two loads write one slot")
        self.loads.append(Load(message, self.next_step_number))
        return []

    def tick(self, now):
        outbox = super().tick(now)
        num_launched_steps = self.next_step_number - len(self.queued) - bool(self.multi_step)
        for load in list(self.loads):
            if load.num_earlier_steps <= num_launched_steps and self.world.rng.random() < LOAD_PROGRESS_PROBABILITY:
                outbox += self.advance(load)
        return outbox

    def advance(self, load):
        slot = load.message.slot
        digest = load.message.adapter.digest
        if load.is_writing:
            self.loads.remove(load)
            self.adapter_digests[slot] = digest
            return [(HUB, AdapterLoaded(slot=slot))]
        if digest in self.world.unreadable:
            self.loads.remove(load)
            self.coverage["could not read an adapter"] += 1
            return [(HUB, AdapterLoaded(slot=slot, failure="its files are gone"))]
        load.is_writing = True
        if self.adapter_digests.pop(slot, None):
            self.coverage["evicted an adapter"] += 1
        return []


class AdapterWorld(World):
    """A digest is the adapter's name and a version. In some runs, old versions are deleted and new ones broken."""

    def __init__(self, seed):
        self.num_slots = 1 + seed % 3
        self.listed = {name: name for name in ADAPTER_NAMES}
        self.versions = itertools.count()
        self.unreadable = set()
        self.changed_names = set()
        self.removed_names = set()
        self.moved_clients = set()  # Those that went on through another gateway, which knows only the current list.
        super().__init__(seed)
        self.change_probability = self.rng.choice([0, 0.002, 0.01])
        self.loses_files = self.rng.random() < 0.3

    @property
    def welcome(self):
        welcome = with_adapters(**self.listed)
        return welcome.model_copy(update={"model": welcome.model.model_copy(update={"max_loras": self.num_slots})})

    def new_worker(self, *worker_args):
        return SlotWorker(self, *worker_args)

    def random_clients(self):
        clients = random_clients(self.rng, [None, *ADAPTER_NAMES])
        for client in clients:
            if client.is_poisoned:
                client.is_poisoned = False
                client.request.prompt.remove(POISON_TOKEN_ID)
        return clients

    def run_event(self):
        if self.rng.random() < self.change_probability:
            self.change_adapter()
        loading = [process for process in self.processes if isinstance(process.core, SlotWorker) and process.core.loads]
        if loading and self.failures_left["worker"] and self.rng.random() < KILL_IN_LOAD_PROBABILITY:
            self.failures_left["worker"] -= 1
            self.coverage["killed a worker in a load"] += 1
            self.break_connection(loading[0].connection)
            loading[0].crash()
        super().run_event()
        for client in self.clients:
            if client.token_ids and client.request.model and not client.request.adapter_digest:
                self.pin_adapter(client)

    def pin_adapter(self, client):
        """As the SDK does with a reply's first piece."""
        client.adapter_digest = client.handle.adapter.digest
        client.request = client.request.model_copy(update={"adapter_digest": client.adapter_digest})
        require(client.adapter_digest.startswith(client.request.model), Fault.WRONG_ADAPTER, "it has another name")

    def change_adapter(self):
        name = self.rng.choice(ADAPTER_NAMES)
        old_digest = self.listed.pop(name, None)
        self.changed_names.add(name)
        if old_digest and self.rng.random() < 0.25:
            self.removed_names.add(name)
        else:
            self.listed[name] = f"{name}{next(self.versions)}"
        if self.loses_files and (digest := self.rng.choice([old_digest, self.listed.get(name)])):
            self.unreadable.add(digest)
        self.publish(self.scheduler.receive(HUB, AdaptersChanged(adapters=self.welcome.model.adapters), self.now))

    def open_request(self, client, gateway):
        if client.gateway:
            self.moved_clients.add(client)
        try:
            client.send(gateway, self.now)
        except RequestError as error:
            client.outcome = error.code

    def check_reply(self, client):
        name = client.request.model
        has_moved = client in self.moved_clients
        may_be_unknown = name in self.removed_names and (has_moved or not client.token_ids)
        has_lost_files = name and any(digest.startswith(name) for digest in self.unreadable)
        may_be_unavailable = has_lost_files or (has_moved and name in self.changed_names)
        if {"unknown_model": may_be_unknown, "unavailable": may_be_unavailable}.get(client.outcome):
            expected = expected_reply(client.request, client.adapter_digest).token_ids[: len(client.token_ids)]
            require(client.token_ids == expected, Fault.WRONG_TOKENS, f"{client.token_ids} in place of {expected}")
            return
        client.check_reply()

    def check_for_leaks(self):
        super().check_for_leaks()
        for slots in self.scheduler.sequences.adapters.slots_by_group.values():
            is_unused = not slots.waiting and not any(slot.users for slot in slots.slots)
            require(is_unused, Fault.LEAKED_ADAPTER, f"in group {slots.group.name}")
        for process in self.processes:
            connection = process.connection
            is_admitted = connection and not connection.is_broken and process.role == "gateway"
            if is_admitted and not connection.to_member and process.core.upstream.id == connection.member_id:
                names = process.core.catalog.models[0].adapter_names
                require(names == list(self.listed), Fault.WRONG_ADAPTER, "a gateway has an old list")


if __name__ == "__main__":
    print(dict(simulate(range(*map(int, sys.argv[1:])), AdapterWorld)))
