"""The commands that run services: all five, or one."""

from functools import partial
from typing import Annotated

from cyclopts import Parameter

from tokenbus_cli.flags import Bus, Copy, Counts, Gateway, Model, Process, Ranks, Shared, Source, Worker
from tokenbus_cli.process.private_bus import own_bus
from tokenbus_cli.process.service import Service, run_service
from tokenbus_cli.process.supervisor import Supervisor
from tokenbus_cli.process.topology import announce, worker_processes
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import configure_logging
from tokenbus_common.model.files import ModelFiles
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
    loading: Model = ModelSettings(),
    trust_remote_code: Annotated[bool, Parameter(group="Model")] = False,
    gateway: Gateway = GatewaySettings(),
    replicas: Counts = Replicas(),
    worker: Worker = WorkerSettings(),
    shared: Shared = SharedSettings(),
    bus: Bus = BusSettings(),
    process: Process = ProcessSettings(),
) -> None:
    """Run all five services on this host, and restart any that fails.

    Args:
        model: A Hugging Face Hub id, or a folder.
        trust_remote_code: Run the Python code that comes with the model.
    """
    configure_logging("supervisor", process)
    if not replicas.workers and not bus.bus:
        raise FatalError("--workers 0 needs a --bus that other hosts' workers can join")
    with own_bus(bus) as bus:
        files, welcome = _read_model(model, loading, shared)
        if replicas.workers and not welcome.model.random_weights:
            files.weight_files()  # here, where the progress bar has the terminal
        source = ModelSource(download_dir=loading.download_dir, trust_remote_code=trust_remote_code)
        service = partial(Service, process=process, bus=bus, source=source)
        services = [
            *worker_processes(service(role="worker", worker=worker), replicas.workers, replicas.tensor_parallel),
            service(role="scheduler", welcome=welcome),
            service(role="gateway", gateway=gateway),
            *[service(role="tokenizer")] * replicas.tokenizers,
            *[service(role="detokenizer")] * replicas.detokenizers,
        ]
        Supervisor(services).run(partial(announce, welcome.model, gateway, process.json_output))


def scheduler(
    model: str,
    *,
    loading: Model = ModelSettings(),
    shared: Shared = SharedSettings(),
    bus: Bus = BusSettings(),
    process: Process = ProcessSettings(),
) -> None:
    """Open the bus and schedule its requests. A bus has one scheduler.

    Args:
        model: A Hugging Face Hub id, or a folder.
    """
    configure_logging("scheduler", process)
    BusAddress.parse(bus)
    _, welcome = _read_model(model, loading, shared)
    run_service(Service(role="scheduler", process=process, bus=bus, welcome=welcome))


def gateway(
    *, gateway: Gateway = GatewaySettings(), bus: Bus = BusSettings(), process: Process = ProcessSettings()
) -> None:
    """Join a bus, and take requests over HTTP and from the SDK."""
    run_service(Service(role="gateway", process=process, bus=bus, gateway=gateway))


def tokenizer(
    *, source: Source = ModelSource(), bus: Bus = BusSettings(), process: Process = ProcessSettings()
) -> None:
    """Join a bus, and turn prompts into tokens."""
    run_service(Service(role="tokenizer", process=process, bus=bus, source=source))


def detokenizer(*, copy: Copy = ModelCopy(), bus: Bus = BusSettings(), process: Process = ProcessSettings()) -> None:
    """Join a bus, and turn tokens into text."""
    run_service(Service(role="detokenizer", process=process, bus=bus, source=ModelSource(**dict(copy))))


def worker(
    *,
    tensor_parallel: int = 1,
    source: Source = ModelSource(),
    worker: Worker = WorkerSettings(),
    ranks: Ranks = RankSettings(),
    bus: Bus = BusSettings(),
    process: Process = ProcessSettings(),
) -> None:
    """Join a bus, and run the model.

    Args:
        tensor_parallel: Start a whole group of that many ranks on this host, and supervise them.
    """
    service = Service(role="worker", process=process, bus=bus, source=source, worker=worker, ranks=ranks)
    if Replicas(tensor_parallel=tensor_parallel).tensor_parallel == 1:
        return run_service(service)
    if ranks != RankSettings():
        raise FatalError(
            "--tensor-parallel starts all ranks itself; --rank and its kin are for starting them one by one"
        )
    configure_logging("supervisor", process)
    BusAddress.parse(bus)
    return Supervisor(worker_processes(service, 1, tensor_parallel)).run(lambda: None)


def _read_model(model: str, loading: ModelSettings, shared: SharedSettings) -> tuple[ModelFiles, Welcome]:
    files = ModelFiles(model, loading.revision, download_dir=loading.download_dir)
    return files, Welcome(model=files.model_info(model, loading), settings=shared)
