"""The commands that run services: all five, or one."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tokenbus_cli.commands.banner import print_banner
from tokenbus_cli.commands.launched import Launcher
from tokenbus_cli.flags import (
    BusFlags,
    GatewayFlags,
    ModelCopyFlags,
    ModelFlags,
    ModelSourceFlags,
    ProcessFlags,
    RankFlags,
    ReplicaFlags,
    SharedFlags,
    WorkerFlags,
    flag_name,
)
from tokenbus_cli.process.private_bus import given_or_private_bus
from tokenbus_cli.process.service import ServiceSpec, run_service
from tokenbus_cli.process.setup import set_up_process
from tokenbus_cli.process.supervisor import Supervisor
from tokenbus_cli.process.topology import default_num_groups, worker_specs
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.machine import numa_nodes
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.opening import open_model_files
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.settings import (
    BusSettings,
    GatewaySettings,
    ModelCopy,
    ModelSettings,
    ModelSource,
    ProcessSettings,
    RankSettings,
    Replicas,
    SharedSettings,
    WorkerSettings,
)


def serve(
    model: str,
    *,
    model_settings: ModelFlags = ModelSettings(),
    trust_remote_code: Annotated[bool, Parameter(group="Model")] = False,
    gateway: GatewayFlags = GatewaySettings(),
    replicas: ReplicaFlags = Replicas(),
    worker: WorkerFlags = WorkerSettings(),
    shared: SharedFlags = SharedSettings(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
    launched: Annotated[bool, Parameter(show=False)] = False,
) -> None:
    """Run all five services on this host, and restart any that fails.

    Args:
        model: A Hugging Face Hub id, a folder, a GGUF file, or REPO:QUANT for a GGUF file on the Hub.
        trust_remote_code: Run the Python code that comes with the model.
        launched: Given by `tokenbus.launch`, whose control socket is then standard input.
    """
    set_up_process("supervisor", process)
    launcher = Launcher(gateway) if launched else None
    if launcher:
        gateway = launcher.gateway
    if replicas.workers == 0 and not bus.bus:
        raise FatalError("--workers 0 needs a --bus that other hosts' workers can join")
    if replicas.workers == 0:
        _warn_of_unused_worker_flags(worker, replicas)
    with given_or_private_bus(bus) as bus:
        read_model = cache(partial(_read_model, model, model_settings, shared))
        source = ModelSource(download_dir=model_settings.download_dir, trust_remote_code=trust_remote_code)
        spec = partial(ServiceSpec, process=process, bus=bus, source=source)
        num_groups = _num_groups(replicas, worker, read_model)
        workers = worker_specs(
            spec(role="worker", worker=worker), num_groups=num_groups, world_size=replicas.tensor_parallel
        )

        # Workers are the last to be ready, so they import torch while this process asks the Hub for the model.
        supervisor = Supervisor(workers)
        with supervisor.starting_early():
            files, welcome = read_model()
            if workers:
                _download_weights(files, welcome)
        supervisor.add([spec(role="scheduler", welcome=welcome), spec(role="gateway", gateway=gateway)])
        supervisor.add([spec(role="tokenizer")] * replicas.tokenizers)
        supervisor.add([spec(role="detokenizer")] * replicas.detokenizers)
        show_banner = partial(print_banner, welcome.model, gateway, json_output=process.json_output)
        supervisor.run(on_ready=launcher.report_ready if launcher else show_banner)


def scheduler(
    model: str,
    *,
    model_settings: ModelFlags = ModelSettings(),
    shared: SharedFlags = SharedSettings(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Open the bus and schedule its requests. A bus has one scheduler.

    Args:
        model: A Hugging Face Hub id, a folder, a GGUF file, or REPO:QUANT for a GGUF file on the Hub.
    """
    set_up_process("scheduler", process)
    BusAddress.parse(bus)  # report a bad address before the model is downloaded
    _, welcome = _read_model(model, model_settings, shared)
    run_service(ServiceSpec(role="scheduler", process=process, bus=bus, welcome=welcome))


def gateway(
    *,
    gateway: GatewayFlags = GatewaySettings(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and take requests over HTTP and from the SDK."""
    run_service(ServiceSpec(role="gateway", process=process, bus=bus, gateway=gateway))


def tokenizer(
    *,
    source: ModelSourceFlags = ModelSource(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and turn prompts into tokens."""
    run_service(ServiceSpec(role="tokenizer", process=process, bus=bus, source=source))


def detokenizer(
    *,
    model_copy: ModelCopyFlags = ModelCopy(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and turn tokens into text."""
    source = ModelSource(**dict(model_copy))
    run_service(ServiceSpec(role="detokenizer", process=process, bus=bus, source=source))


def worker(
    *,
    tensor_parallel: int = 1,
    source: ModelSourceFlags = ModelSource(),
    worker: WorkerFlags = WorkerSettings(),
    ranks: RankFlags = RankSettings(),
    bus: BusFlags = BusSettings(),
    process: ProcessFlags = ProcessSettings(),
) -> None:
    """Join a bus, and run the model.

    Args:
        tensor_parallel: Start a whole group of this many ranks on this host, and supervise them.
    """
    spec = ServiceSpec(role="worker", process=process, bus=bus, source=source, worker=worker, ranks=ranks)
    world_size = Replicas(tensor_parallel=tensor_parallel).tensor_parallel  # Replicas checks the flag's range
    if world_size == 1:
        run_service(spec)
        return
    if ranks != RankSettings():
        raise FatalError(
            "--tensor-parallel starts all ranks itself; --rank and its kin are for starting them one by one"
        )
    set_up_process("supervisor", process)
    BusAddress.parse(bus)  # report a bad address before any rank starts
    Supervisor(worker_specs(spec, num_groups=1, world_size=world_size)).run(on_ready=lambda: None)


def _num_groups(
    replicas: Replicas, worker: WorkerSettings, read_model: Callable[[], tuple[ModelFiles, Welcome]]
) -> int:
    """Only a host with several NUMA nodes needs the size of the weights for this."""
    if replicas.workers is not None:
        return replicas.workers
    if len(numa_nodes()) < 2:
        return 1
    weight_files = _download_weights(*read_model())
    if not weight_files:
        return 1
    weight_bytes = sum(file.stat().st_size for file in weight_files)
    return default_num_groups(worker, world_size=replicas.tensor_parallel, weight_bytes=weight_bytes)


def _download_weights(files: ModelFiles, welcome: Welcome) -> list[Path]:
    """In this process and not in a worker, since the progress bar needs the terminal."""
    return [] if welcome.model.random_weights else files.weight_files()


def _warn_of_unused_worker_flags(worker: WorkerSettings, replicas: Replicas) -> None:
    field_names = worker.model_fields_set | (replicas.model_fields_set & {"tensor_parallel"})
    if field_names:
        flags = " ".join(flag_name(name) for name in sorted(field_names))
        log.warning("these flags have no effect with --workers 0; give them to each `tokenbus worker`", flags=flags)


def _read_model(model: str, settings: ModelSettings, shared: SharedSettings) -> tuple[ModelFiles, Welcome]:
    """The model's files, and the Welcome that the scheduler will send to every member."""
    files = open_model_files(model, settings.revision, download_dir=settings.download_dir)
    return files, Welcome(model=files.model_info(model, settings), settings=shared)
