"""The commands that run services: all five, or one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tokenbus_cli.commands.banner import print_banner
from tokenbus_cli.commands.launched import Launcher
from tokenbus_cli.flags import (
    BusFlags,
    ConfigFlags,
    GatewayFlags,
    ModelCopyFlags,
    ModelFlags,
    ModelSourceFlags,
    ProcessFlags,
    RankFlags,
    RecordFlags,
    ReplicaFlags,
    SharedFlags,
    WorkerFlags,
    flag_name,
)
from tokenbus_cli.fleet.config import FleetConfig, ModelConfig
from tokenbus_cli.fleet.fleet import Fleet
from tokenbus_cli.fleet.follower import ConfigFollower
from tokenbus_cli.fleet.model_reading import read_model
from tokenbus_cli.fleet.private_bus import private_folder
from tokenbus_cli.fleet.reader import CommandLine, given_flags, read_config
from tokenbus_cli.process.service import ServiceSpec, run_service
from tokenbus_cli.process.setup import set_up_process
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.control import SERVICES, Role
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import (
    BusSettings,
    ConfigSettings,
    GatewaySettings,
    ModelCopy,
    ModelSettings,
    ModelSource,
    ProcessSettings,
    RankSettings,
    RecordSettings,
    Replicas,
    Settings,
    SharedSettings,
    WorkerSettings,
)

ConfigFile = Annotated[Path | None, Parameter(group="Config file")]


def serve(
    model: str | None = None,
    *more_models: str,
    config: ConfigFile = None,
    model_settings: ModelFlags = ModelSettings(),
    trust_remote_code: Annotated[bool, Parameter(group="Model")] = False,
    gateway: GatewayFlags = GatewaySettings(),
    replicas: ReplicaFlags = Replicas(),
    worker: WorkerFlags = WorkerSettings(),
    shared: SharedFlags = SharedSettings(),
    record: RecordFlags = RecordSettings(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
    launched: Annotated[bool, Parameter(show=False)] = False,
) -> None:
    """Run all five services on this host, and restart any that fails.

    Args:
        model: The default model: a Hub id, a folder, a GGUF file, or REPO:QUANT for a GGUF file on the Hub.
        more_models: Further models, behind the same ports.
        config: A TOML file of flags, models and tenants. Its changes are applied while the server runs.
        trust_remote_code: Run the Python code that comes with the model.
        launched: Given by `tokenbus.launch`, whose control socket is then standard input.
    """
    launcher = Launcher(gateway) if launched else None
    flags = given_flags(model_settings, launcher.gateway if launcher else gateway, replicas, worker, shared)
    flags |= given_flags(record, bus, process)
    if trust_remote_code:
        flags["trust_remote_code"] = True
    with private_folder() as folder:
        models = (model, *more_models) if model else more_models
        command = CommandLine(flags, models, config_file=config, private_bus=f"ipc://{folder}")
        fleet_config = read_config(command)
        set_up_process("supervisor", fleet_config.process)
        for each in fleet_config.models:
            if not each.replicas.has_workers:
                _warn_of_unused_worker_flags(each.worker, each.replicas)
        on_ready: Callable[[list[ModelInfo]], None] = partial(print_banner, config=fleet_config)
        follower = ConfigFollower(command, fleet_config) if config else None
        Fleet(fleet_config, follower, frozenset(SERVICES), folder).run(launcher.report_ready if launcher else on_ready)


def scheduler(
    model: str | None = None,
    *,
    config: ConfigFlags = ConfigSettings(),
    model_settings: ModelFlags = ModelSettings(),
    shared: SharedFlags = SharedSettings(),
    record: RecordFlags = RecordSettings(),
    disk_cache: Annotated[Path | None, Parameter(group="Scheduling")] = None,
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Open the bus and schedule its requests. A bus has one scheduler.

    Args:
        model: A Hugging Face Hub id, a folder, a GGUF file, or REPO:QUANT for a GGUF file on the Hub.
        disk_cache: A folder in which to note each `reset-cache`, so that it reaches the disks of absent workers.
    """
    worker = WorkerSettings(disk_cache=disk_cache) if disk_cache else WorkerSettings()
    if config.config:
        groups = (ModelCopy(model=model), model_settings, shared, record, worker, bus, process)
        _follow_config("scheduler", config, *groups)
        return
    if model is None:
        raise FatalError("there is no model: give MODEL, or --config")
    set_up_process("scheduler", process)
    BusAddress.parse(bus)  # report a bad address before the model is downloaded
    model_config = ModelConfig(name=model, model=model, bus=bus, settings=model_settings, shared=shared)
    welcome = read_model(model_config, fetches_weights=False).welcome
    run_service(ServiceSpec(role="scheduler", process=process, bus=bus, welcome=welcome, record=record, worker=worker))


def gateway(
    *,
    config: ConfigFile = None,
    gateway: GatewayFlags = GatewaySettings(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and take requests over HTTP and from the SDK.

    Args:
        config: A TOML file of flags, models and tenants. The gateway joins every model's bus, and follows its changes.
    """
    if config:
        _follow_config("gateway", ConfigSettings(config=config), gateway, bus, process)
        return
    BusAddress.parse(bus)
    run_service(ServiceSpec(role="gateway", process=process, bus=bus, plan=GatewayPlan.for_one_bus(gateway, bus)))


def tokenizer(
    *,
    config: ConfigFlags = ConfigSettings(),
    source: ModelSourceFlags = ModelSource(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and turn prompts into tokens."""
    if config.config:
        _follow_config("tokenizer", config, source, bus, process)
        return
    run_service(ServiceSpec(role="tokenizer", process=process, bus=bus, source=source))


def detokenizer(
    *,
    config: ConfigFlags = ConfigSettings(),
    model_copy: ModelCopyFlags = ModelCopy(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and turn tokens into text."""
    if config.config:
        _follow_config("detokenizer", config, model_copy, bus, process)
        return
    source = ModelSource(**dict(model_copy))
    run_service(ServiceSpec(role="detokenizer", process=process, bus=bus, source=source))


def worker(
    *,
    tensor_parallel: int | None = None,
    config: ConfigFlags = ConfigSettings(),
    source: ModelSourceFlags = ModelSource(),
    worker: WorkerFlags = WorkerSettings(),
    ranks: RankFlags = RankSettings(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and run the model.

    Args:
        tensor_parallel: Start a whole group of this many ranks on this host, and supervise them. Default: 1.
    """
    replicas = Replicas() if tensor_parallel is None else Replicas(tensor_parallel=tensor_parallel)
    if not config.config and replicas.tensor_parallel == 1:
        run_service(ServiceSpec(role="worker", process=process, bus=bus, source=source, worker=worker, ranks=ranks))
        return
    if ranks != RankSettings():
        flag = "--config" if config.config else "--tensor-parallel"
        raise FatalError(f"{flag} starts all ranks itself; --rank and its kin are for starting them one by one")
    if config.config:
        _follow_config("worker", config, source, worker, replicas, bus, process)
        return
    set_up_process("supervisor", process)
    BusAddress.parse(bus)  # report a bad address before any rank starts
    model = ModelConfig(name="", model="", bus=bus, source=source, worker=worker, replicas=replicas)
    with private_folder() as folder:
        Fleet(FleetConfig([model], process), None, frozenset(["worker"]), folder).run(on_ready=lambda _: None)


def _follow_config(role: Role, config: ConfigSettings, *groups: Settings) -> None:
    """Supervise this role's processes for the file's models."""
    flags = given_flags(*groups)
    if flags.pop("model", None):
        raise FatalError("with --config, a single service takes its models from the file alone")
    command = CommandLine(flags, config_file=config.config, only=config.only, has_gateway=role == "gateway")
    fleet_config = read_config(command)
    unknown_names = set(config.only) - {model.name for model in fleet_config.models}
    set_up_process("supervisor", fleet_config.process)
    if unknown_names:  # The file may gain them later.
        log.warning("--only names models that the config file lacks", models=sorted(unknown_names))
    with private_folder() as folder:
        Fleet(fleet_config, ConfigFollower(command, fleet_config), frozenset([role]), folder).run(lambda _: None)


def _warn_of_unused_worker_flags(worker: WorkerSettings, replicas: Replicas) -> None:
    field_names = worker.model_fields_set - {"disk_cache"}  # The scheduler reads that one too.
    field_names |= replicas.model_fields_set & {"tensor_parallel"}
    if field_names:
        flags = " ".join(flag_name(name) for name in sorted(field_names))
        log.warning("these flags have no effect with --workers 0; give them to each `tokenbus worker`", flags=flags)
