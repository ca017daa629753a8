"""Which generations run, give way and end while the config changes.

Every supervisor follows these rules by itself, from the same file and the same buses:

- A generation that the file names starts beside the older ones. It *has served* once its bus has had every role.
- One that the file no longer names stays in the gateways' plan until its successors have served, or a later generation
  of its model has. It is then *retired*, and ends once no gateway is on its bus. A gateway leaves when its last request
  there has moved or ended.
- Where a new generation lacks memory, a GPU or its address, the older ones that it replaces drain and *give way* first,
  and so do retired ones. If it then fails, they start again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenbus_cli.fleet.bus_watch import BusWatch
from tokenbus_cli.fleet.config import FleetConfig, ModelConfig
from tokenbus_cli.fleet.generation import Generation
from tokenbus_cli.process.child_group import Failure
from tokenbus_common.logs import log
from tokenbus_common.plan import ModelPlan
from tokenbus_common.protocol.control import PIPELINE_ROLES, Notice, Role

FIRST_RETRY_SECONDS = 15.0  # after a generation has failed to start; the pause then doubles
MAX_RETRY_SECONDS = 600.0
UNUSED_SECONDS = 3.0  # for which a retired bus has had no gateway, which may only have been joining again
IDLE_SECONDS = 1.5  # until every gateway has heard of a drain, and has received the last tokens
# The settings of a worker that can change its `numerics_id`.
NUMERICS_FIELDS = {
    "device",
    "backend",
    "disable_custom_kernels",
    "deterministic",
    "dtype",
    "quantize",
    "kv_cache_dtype",
}


@dataclass(eq=False)
class Stage:
    """A generation's place in the rollout."""

    generation: Generation
    watch: BusWatch | None  # None with no config file, when nothing changes
    has_served: bool = False
    successor_names: set[str] | None = None  # None while the file names this generation
    is_retired: bool = False
    last_used: float = 0.0

    failure: str | None = None  # of its last start
    retry_at: float = math.inf
    retry_seconds: float = FIRST_RETRY_SECONDS

    needed_roles: set[Role] = field(default_factory=set)  # that older generations must give up before it starts them
    has_displaced: bool = False
    gives_way_to: "Stage | None" = None
    giving_way_since: float = 0.0
    last_busy: float = 0.0

    @property
    def config(self) -> ModelConfig:
        return self.generation.config

    @property
    def is_wanted(self) -> bool:
        return self.successor_names is None

    @property
    def is_on_bus(self) -> bool:
        """Whether its scheduler runs, on any host."""
        return self.watch is not None and self.watch.welcome is not None

    @property
    def ready_roles(self) -> set[Role]:
        """Those that have a member on its bus, from any host."""
        return {member.role for member in self.watch.status.members} if self.watch and self.watch.status else set()

    @property
    def has_every_role(self) -> bool:
        return self.ready_roles.issuperset(PIPELINE_ROLES)

    @property
    def num_sequences(self) -> int:
        return self.watch.status.running + self.watch.status.waiting if self.watch and self.watch.status else 0

    def shares_address(self, other: "Stage") -> bool:
        return self.config.bus.bus == other.config.bus.bus

    def may_displace(self, older: "Stage") -> bool:
        """Another model's older generation may be all that serves that model."""
        is_successor = self.config.name in (older.successor_names or ())
        return is_successor or older.is_retired or self.shares_address(older)


class Rollout:
    def __init__(self, new_stage: Callable[[ModelConfig], Stage]) -> None:
        self.wanted: dict[str, Stage] = {}  # by name, in the order of the config
        self._older: list[Stage] = []  # those that the config no longer names, the oldest first
        self._earlier_names: list[str] = []  # of the gateway's plan before the last edit, in its order
        self._new_stage = new_stage
        self._max_drain_seconds = 0.0

    @property
    def stages(self) -> list[Stage]:
        return [*self._older, *self.wanted.values()]

    def apply(self, config: FleetConfig) -> None:
        # New requests wait through a drain and the loading after it, and must not time out.
        self._max_drain_seconds = min(config.gateway.graceful_termination_timeout, config.gateway.recovery_timeout / 2)
        self._earlier_names = self._listed_names()
        others = self.stages
        self.wanted = {model.name: self._adopt(model, others) for model in config.models}
        served_names = {stage.config.name for stage in others if stage.has_served}
        added_names = {name for name, stage in self.wanted.items() if stage not in others} - served_names
        self._older = [stage for stage in others if stage not in self.wanted.values()]
        for stage in self._older:
            if stage.config.name in self.wanted:
                stage.successor_names = {stage.config.name}
            elif stage.successor_names is None or not stage.successor_names <= self.wanted.keys():
                # It may have been renamed, so it stays until the new models serve.
                stage.successor_names = ((stage.successor_names or set()) & self.wanted.keys()) | added_names

    def retry(self) -> None:
        """Start every failed generation again, and read all adapters again."""
        for stage in self.wanted.values():
            if stage.failure and not stage.has_served:
                stage.retry_at = 0
                stage.has_displaced = False
            elif stage.generation.reading and (stage.config.settings.max_loras or stage.config.adapter_names):
                stage.generation.read()

    def tick(self, now: float) -> None:
        failures = {self.wanted[name].config.digest: cause for name, cause in self.local_failures().items()}
        for stage in self.stages:
            if stage.watch:
                stage.watch.poll(Notice(draining=stage.gives_way_to is not None, failures=failures), now)
            self._note_serving(stage)
        for stage in self._older:
            newer = stage.gives_way_to
            if newer and not newer.has_served and (newer.failure or not newer.is_wanted):
                self._resume(stage)
        for stage in self.wanted.values():
            if not stage.has_served:
                self._advance_start(stage, now)
        for stage in list(self._older):
            self._advance_end(stage, now)
        for stage in self.stages:
            stage.generation.tick()

    def local_failures(self) -> dict[str, str]:
        """By the model's name: what keeps its newest settings from being in force on this host."""
        causes = {name: stage.failure or stage.generation.reading_failure for name, stage in self.wanted.items()}
        return {name: cause for name, cause in causes.items() if cause}

    def failures(self) -> dict[str, str]:
        """The same for all hosts."""
        by_digest: dict[str, str] = {}
        for stage in self.stages:
            if stage.watch and stage.watch.status:
                by_digest |= stage.watch.status.failures
        digests = {name: stage.config.digest for name, stage in self.wanted.items()}
        reported = {name: by_digest[digest] for name, digest in digests.items() if digest in by_digest}
        return reported | self.local_failures()

    def model_plans(self) -> list[ModelPlan]:
        """For the gateway, with the default model first."""
        listed = [stage for stage in self.stages if not stage.is_retired]
        failures = self.failures()
        plans = []
        for name in self._listed_names():
            stages = [stage for stage in listed if stage.config.name == name]
            plan = ModelPlan(
                name=name,
                buses=list(dict.fromkeys(stage.generation.bus for stage in stages)),
                adapter_names=stages[0].config.adapter_names,
                failure=None if stages[0].has_served else failures.get(name),
            )
            plans.append(plan)
        return plans

    def _listed_names(self) -> list[str]:
        """A removed model that is still served keeps its place, so it is the default only if it was before."""
        names = list(self.wanted)
        removed_names = {stage.config.name for stage in self._older if not stage.is_retired} - self.wanted.keys()
        for index, name in enumerate(self._earlier_names):
            if name in removed_names:
                names.insert(index, name)
        return names

    def _adopt(self, config: ModelConfig, stages: list[Stage]) -> Stage:
        """The generation with these settings, which is new unless it still runs."""
        for stage in stages:
            if (stage.config.name, stage.config.digest) == (config.name, config.digest):
                self._keep(stage, config, stages)
                return stage
        stage = self._new_stage(config)
        self._wait_for_address(stage, stages)
        return stage

    def _wait_for_address(self, stage: Stage, stages: list[Stage]) -> None:
        if any(other is not stage and stage.shares_address(other) for other in stages):
            stage.needed_roles = set(PIPELINE_ROLES)
            stage.generation.held_roles = set(PIPELINE_ROLES)

    def _keep(self, stage: Stage, config: ModelConfig, stages: list[Stage]) -> None:
        has_other_adapters = config.settings.lora_adapters != stage.config.settings.lora_adapters
        stage.generation.config = config
        if has_other_adapters:
            stage.generation.read()
        if not stage.is_wanted:
            if stage.is_retired and stage.generation.held_roles:
                # Its successor has taken the place of its processes, so it starts as a new generation does.
                stage.has_served = False
                stage.has_displaced = False
                self._wait_for_address(stage, stages)
            stage.successor_names = None
            stage.is_retired = False
            self._resume(stage)

    def _note_serving(self, stage: Stage) -> None:
        generation = stage.generation
        if stage.has_served or not generation.can_serve:
            return
        if stage.watch:
            if not stage.has_every_role or not generation.is_settled:
                return
            log.info("a model is ready", model=stage.config.name, bus=stage.config.bus.bus)
        stage.has_served = True
        stage.failure = None

    def _advance_start(self, stage: Stage, now: float) -> None:
        generation = stage.generation
        if stage.retry_at < math.inf or (stage.failure and stage.has_displaced):
            if now >= stage.retry_at and not generation.has_processes(set(PIPELINE_ROLES)):
                stage.retry_at = math.inf
                stage.failure = None if stage.needed_roles else stage.failure
                generation.held_roles = set(stage.needed_roles)
                generation.read()
            return
        failure = generation.failure
        if failure and not (failure.lacks_room and stage.needed_roles):
            self._on_failure(stage, failure, now)
        elif stage.needed_roles:
            self._make_room(stage, now)

    def _on_failure(self, stage: Stage, failure: Failure, now: float) -> None:
        displaceable = filter(stage.may_displace, self._older)
        could_free_room = any(older.generation.has_processes({"worker"}) for older in displaceable)
        if failure.lacks_room and could_free_room:
            log.info("new workers will start in place of the old", model=stage.config.name, cause=failure.cause)
            stage.needed_roles = {"worker"}
            stage.generation.held_roles = {"worker"}
            return
        stage.failure = failure.cause
        stage.generation.held_roles = set(PIPELINE_ROLES)
        stage.needed_roles = set(PIPELINE_ROLES) if any(map(stage.shares_address, self._older)) else set()
        # A start that has cost the older generation its processes is not tried again until SIGHUP.
        stage.retry_at = math.inf if stage.has_displaced else now + stage.retry_seconds
        stage.retry_seconds = min(2 * stage.retry_seconds, MAX_RETRY_SECONDS)

    def _make_room(self, stage: Stage, now: float) -> None:
        """Older generations give way only once the new one's model has been read, here or by its scheduler's host."""
        generation = stage.generation
        if not generation.reading and not stage.is_on_bus:
            return
        roles = stage.needed_roles
        is_in_the_way = stage.shares_address if "scheduler" in roles else stage.may_displace
        in_the_way = list(filter(is_in_the_way, self._older))
        for older in in_the_way:
            if older.gives_way_to is None:
                older.gives_way_to = stage
                older.giving_way_since = now
                older.last_busy = now
            if self._is_drained(older, stage, now):
                older.generation.held_roles |= roles
        have_given_way = all(roles <= older.generation.held_roles for older in in_the_way)
        if have_given_way and not any(each.generation.has_processes(roles) for each in (stage, *in_the_way)):
            stage.has_displaced |= any(older.has_served for older in in_the_way)
            stage.needed_roles = set()
            generation.held_roles = set()

    def _is_drained(self, older: Stage, newer: Stage, now: float) -> bool:
        """Whether the older generation's streams have ended, can go on in the newer one, or have had their time."""
        has_lost_address = older.shares_address(newer) and newer.is_on_bus
        if not older.has_served or has_lost_address or _gives_same_text(older.config, newer.config):
            return True
        # Gateways may hold streams for a bus that lacks a role.
        if not older.has_every_role or older.num_sequences:
            older.last_busy = now
        return now - older.last_busy > IDLE_SECONDS or now - older.giving_way_since > self._max_drain_seconds

    def _advance_end(self, stage: Stage, now: float) -> None:
        if not stage.is_retired and not self._is_needed(stage):
            stage.is_retired = True
            stage.last_used = now
        if not stage.is_retired:
            return

        if stage.has_served and "gateway" in stage.ready_roles:
            stage.last_used = now
        if not stage.has_served or now - stage.last_used > UNUSED_SECONDS:
            stage.generation.held_roles = set(PIPELINE_ROLES)
            if not stage.generation.has_processes(set(PIPELINE_ROLES)):
                self._older.remove(stage)
                if stage.watch:
                    stage.watch.close()

    def _is_needed(self, stage: Stage) -> bool:
        """Whether gateways must keep an older generation in their plan."""
        assert stage.successor_names is not None
        if all(self.wanted[name].has_served for name in stage.successor_names if name in self.wanted):
            return False
        same_model = [older for older in self._older if older.config.name == stage.config.name]
        index = same_model.index(stage)
        if any(later.has_served and not later.is_retired for later in same_model[index + 1 :]):
            return False
        # Hosts that learn of an edit later may yet bring this generation up, in place of the one before it.
        may_yet_serve = stage.generation.is_remote and any(earlier.has_served for earlier in same_model[:index])
        return stage.has_served or may_yet_serve

    def _resume(self, stage: Stage) -> None:
        stage.gives_way_to = None
        stage.generation.held_roles = set(stage.needed_roles)


def _gives_same_text(old: ModelConfig, new: ModelConfig) -> bool:
    """Whether open streams can move to the new generation, and so need not end first."""

    def what_decides_the_text(config: ModelConfig) -> object:
        numerics = config.worker.model_dump(include=NUMERICS_FIELDS)
        return config.name, config.model, config.settings, numerics, config.replicas.tensor_parallel

    return what_decides_the_text(old) == what_decides_the_text(new)
