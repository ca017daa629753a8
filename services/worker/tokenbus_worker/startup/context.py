"""What a worker process has before it loads a model."""

from dataclasses import dataclass

from tokenbus_common.settings import ModelSource, WorkerSettings
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.distributed import ParallelGroup


@dataclass(frozen=True)
class WorkerContext:
    source: ModelSource
    settings: WorkerSettings
    device: Device
    parallel_group: ParallelGroup
    inherited_fields: frozenset[str] = frozenset()  # the settings that were given for all models of a server
