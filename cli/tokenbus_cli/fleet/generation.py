"""A generation: one model under one set of settings, with a bus of its own and the processes of it that run here."""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenbus_cli.fleet.config import ModelConfig
from tokenbus_cli.fleet.model_reading import ModelReading, confirm_adapters, in_background, read_model, reread_adapters
from tokenbus_cli.process.child_group import ChildGroup, Failure
from tokenbus_cli.process.service import ServiceSpec
from tokenbus_cli.process.supervisor import Supervisor
from tokenbus_cli.process.topology import default_num_groups, worker_specs
from tokenbus_common.bus.keys import copy_key
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.machine import numa_nodes
from tokenbus_common.protocol.control import PIPELINE_ROLES, Role
from tokenbus_common.settings import ProcessSettings


@dataclass(frozen=True)
class Host:
    """What the generations of one supervisor share."""

    supervisor: Supervisor
    roles: frozenset[Role]  # those that run here
    process: ProcessSettings
    private_folder: Path


class Generation:
    """Keeps a group of children for each role that is not in `held_roles`."""

    def __init__(self, config: ModelConfig, host: Host) -> None:
        self.config = config
        self.bus = config.bus
        if config.bus_key:  # The key's file may change, and children that start again need the key of their bus.
            self.bus = config.bus.model_copy(update={"bus_key": copy_key(config.bus_key, host.private_folder)})
        self.held_roles: set[Role] = set()
        self.reading: ModelReading | None = None
        self.reading_failure: str | None = None
        self._host = host
        self._roles = [role for role in PIPELINE_ROLES if role in host.roles]
        if not config.replicas.has_workers and "worker" in self._roles:
            self._roles.remove("worker")
        self._groups: dict[Role, ChildGroup] = {}
        self._pending_reading: Future[ModelReading] | None = None
        self.read()

    @property
    def is_remote(self) -> bool:
        """Whether all its processes run on other hosts, as they do for a gateway's supervisor."""
        return not self._roles

    @property
    def can_serve(self) -> bool:
        """Whether every role that runs here has a ready child."""
        return all(role in self._groups and self._groups[role].can_serve for role in self._roles)

    @property
    def is_settled(self) -> bool:
        """Whether no child is still on its first start."""
        return all(group.is_settled for group in self._groups.values())

    @property
    def failure(self) -> Failure | None:
        """Why the processes cannot start."""
        if self.reading_failure and not self.reading:
            return Failure(self.reading_failure)
        return next((group.failure for group in self._groups.values() if group.failure), None)

    def has_processes(self, roles: set[Role]) -> bool:
        return any(role in roles for role in self._groups)

    def read(self) -> None:
        """Read the model if this host runs its scheduler or, if that was done, its adapters again."""
        if "scheduler" not in self._roles:
            return
        has_fixed_adapters = "scheduler" in self._groups and not self.config.settings.max_loras
        if self.reading and has_fixed_adapters:
            work = partial(confirm_adapters, self.config, self.reading)
        elif self.reading:
            work = partial(reread_adapters, self.config, self.reading)
        else:
            work = partial(read_model, self.config, fetches_weights="worker" in self._roles)
            self.reading_failure = None
        self._pending_reading = in_background(work, on_done=self._host.supervisor.wake)

    def tick(self) -> None:
        supervisor = self._host.supervisor
        if self._pending_reading and self._pending_reading.done():
            self._take_reading(self._pending_reading)
        for role in self._roles:
            group = self._groups.get(role)
            if group and role in self.held_roles:
                supervisor.dismiss(group)
            if group and group.has_ended:
                del self._groups[role]
            if role not in self._groups and role not in self.held_roles and (specs := self._specs(role)):
                self._groups[role] = supervisor.add(specs)

    def _take_reading(self, reading: Future[ModelReading]) -> None:
        self._pending_reading = None
        try:
            self.reading = reading.result()
        except Exception as error:  # One model's files must not end the other models.
            self.reading_failure = str(error) if isinstance(error, FatalError) else repr(error)
            if self.reading:
                log.error("the adapters stay as they were", model=self.config.name, cause=self.reading_failure)
            return
        self.reading_failure = None
        if schedulers := self._groups.get("scheduler"):
            schedulers.update(self._specs("scheduler")[0])

    def _specs(self, role: Role) -> list[ServiceSpec]:
        """Empty while they depend on a reading that is under way."""
        config = self.config
        spec = partial(ServiceSpec, role=role, process=self._host.process, bus=self.bus, source=config.source)
        if role == "worker":
            template = spec(worker=config.worker, inherited_fields=config.inherited_fields)
            return worker_specs(
                template,
                num_groups=self._num_worker_groups(),
                world_size=config.replicas.tensor_parallel,
                num_prefill_groups=config.replicas.prefill_workers,
            )
        if "scheduler" in self._roles and not self.reading:
            return []
        if self.reading and role == "scheduler":
            bus = self.bus.model_copy(update={"bus": config.listen_address})
            return [spec(bus=bus, welcome=self.reading.welcome, record=config.record, worker=config.worker)]
        return [spec()] * (config.replicas.tokenizers if role == "tokenizer" else config.replicas.detokenizers)

    def _num_worker_groups(self) -> int:
        """Workers are the last to be ready, so they start ahead of the reading unless their number depends on it."""
        replicas = self.config.replicas
        if replicas.workers is not None:
            return replicas.workers
        if len(numa_nodes()) < 2 or replicas.prefill_workers or "scheduler" not in self._roles:
            return 1
        if not self.reading:
            return 0
        if not self.reading.weight_bytes:
            return 1
        weight_bytes = self.reading.weight_bytes
        return default_num_groups(self.config.worker, world_size=replicas.tensor_parallel, weight_bytes=weight_bytes)
