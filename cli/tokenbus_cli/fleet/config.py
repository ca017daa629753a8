"""All settings of a server, once its flags and its config file are put together."""

from dataclasses import dataclass, field

from tokenbus_common.bus.keys import KeyPair
from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import parse_adapters
from tokenbus_common.settings import (
    BusSettings,
    GatewaySettings,
    ModelSettings,
    ModelSource,
    ProcessSettings,
    RecordSettings,
    Replicas,
    SharedSettings,
    TenantSettings,
    WorkerSettings,
)


@dataclass(frozen=True)
class ModelConfig:
    name: str
    model: str  # a Hub id, a folder or a GGUF file
    bus: BusSettings
    digest: str = ""  # of the settings in the file that need new processes; the same on every host
    listen_address: str | None = None  # where the scheduler opens the bus, if that is not the members' address
    bus_key: KeyPair | None = field(default=None, repr=False)  # what `bus.bus_key` held when the file was read
    settings: ModelSettings = field(default_factory=ModelSettings)
    source: ModelSource = field(default_factory=ModelSource)
    shared: SharedSettings = field(default_factory=SharedSettings)
    worker: WorkerSettings = field(default_factory=WorkerSettings)
    replicas: Replicas = field(default_factory=Replicas)
    record: RecordSettings = field(default_factory=RecordSettings)
    inherited_fields: frozenset[str] = frozenset()  # set for all models, and so not an error where they do not apply

    def __post_init__(self) -> None:
        device = self.worker.device
        num_groups = self.replicas.prefill_workers + (1 if self.replicas.workers is None else self.replicas.workers)
        num_processes = self.replicas.tensor_parallel * num_groups
        if self.replicas.prefill_workers and self.worker.phase != "both":
            raise FatalError("--prefill-workers sets every worker's phase, so it cannot be used with --phase")
        if num_processes > 1 and device and ":" in device:
            raise FatalError(f"{num_processes} worker processes cannot share {device}; leave the index out")

    @property
    def adapter_names(self) -> list[str]:
        flag_value = self.settings.lora_adapters
        return list(parse_adapters(flag_value, self.name)) if flag_value else []


@dataclass(frozen=True)
class FleetConfig:
    models: list[ModelConfig]  # The first is the default model.
    process: ProcessSettings
    gateway: GatewaySettings = field(default_factory=GatewaySettings)
    tenants: dict[str, TenantSettings] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # for the log: what is valid, but probably not meant

    @property
    def needs_key(self) -> bool:
        return bool(self.tenants or self.gateway.api_key)
