"""The `tokenbus` command."""

import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter
from cyclopts.config import Env
from pydantic import ValidationError

from tokenbus import Client, TokenbusError
from tokenbus_cli.chat import converse
from tokenbus_cli.private_bus import find_bus, own_bus
from tokenbus_cli.profile import write_profile
from tokenbus_cli.serve import announce, worker_processes
from tokenbus_cli.service import Service, run_service
from tokenbus_cli.supervisor import Supervisor
from tokenbus_cli.visit import visit_bus
from tokenbus_common.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.keys import generate_keys
from tokenbus_common.logs import configure_logging
from tokenbus_common.messages import HUB, CacheReset, ResetCache, Welcome
from tokenbus_common.model_files import ModelFiles
from tokenbus_common.settings import (
    BusSettings,
    GatewaySettings,
    ModelCopy,
    ModelSettings,
    ModelSource,
    ProcessSettings,
    ProfileSettings,
    RankSettings,
    Replicas,
    SharedSettings,
    WorkerSettings,
)

PREFIX = "TOKENBUS_"

app = App(
    name="tokenbus",
    help="An LLM inference server made of small processes on a ZeroMQ bus.",
    version=partial(version, "tokenbus"),
    config=Env(PREFIX, command=False),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)

Bus = Annotated[BusSettings, Parameter(name="*", group="Bus")]
Copy = Annotated[ModelCopy, Parameter(name="*", group="Model")]
Gateway = Annotated[GatewaySettings, Parameter(name="*", group="Gateway")]
Model = Annotated[ModelSettings, Parameter(name="*", group="Model")]
Process = Annotated[ProcessSettings, Parameter(name="*", group="Process")]
Profiling = Annotated[ProfileSettings, Parameter(name="*", group="Profile")]
Ranks = Annotated[RankSettings, Parameter(name="*", group="Ranks on several hosts")]
Counts = Annotated[Replicas, Parameter(name="*", group="Replicas")]
Shared = Annotated[SharedSettings, Parameter(name="*", group="Scheduling")]
Source = Annotated[ModelSource, Parameter(name="*", group="Model")]
Worker = Annotated[WorkerSettings, Parameter(name="*", group="Worker")]


@app.command(sort_key=0)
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
        files = ModelFiles(model, loading.revision, download_dir=loading.download_dir)
        welcome = Welcome(model=files.card(model, loading), settings=shared)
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


@app.command(sort_key=1)
def chat(
    *,
    address: str = "tcp://127.0.0.1:5555",
    api_key: str | None = None,
    server_key: Path | None = None,
    system: str | None = None,
    temperature: float = 0.7,
    max_tokens: int | None = None,
) -> None:
    """Talk to a running server.

    Args:
        address: The gateway's SDK port.
        api_key: One of the server's keys, where it has any.
        server_key: The sdk.pub file, where that port is encrypted.
        system: A system prompt.
        temperature: 0 takes the likeliest token each time.
        max_tokens: The longest reply. Default: up to the end of the context.
    """
    try:
        client = Client(address, api_key=api_key, server_key=server_key.read_text() if server_key else None)
    except (OSError, ValueError) as error:
        raise FatalError(str(error)) from None
    with client:
        converse(client, system, {"temperature": temperature, "max_tokens": max_tokens})


@app.command(sort_key=2)
def status(*, url: str = "http://127.0.0.1:8000", api_key: str | None = None) -> None:
    """Show a running server's members and their load. The exit status is 1 unless it is serving.

    Args:
        url: The gateway's HTTP address.
        api_key: One of the server's keys, where it has any.
    """
    from tokenbus_cli.status import show_status  # no service needs its imports

    if not show_status(url, api_key):
        sys.exit(1)


@app.command(sort_key=3)
def reset_cache(*, bus: Bus = BusSettings()) -> None:
    """Empty a running server's prefix cache. Without --bus, that of your one `tokenbus serve` on this host."""
    with visit_bus(find_bus(bus)) as visit:
        visit.send(HUB, ResetCache())
        print(f"the prefix cache has forgotten {visit.expect(CacheReset).blocks} blocks")


@app.command(sort_key=4)
def profile(*, settings: Profiling = ProfileSettings(), bus: Bus = BusSettings()) -> None:
    """Record a torch trace of a worker's next steps. Without --bus, in your one `tokenbus serve` on this host."""
    write_profile(find_bus(bus), settings)


@app.command(sort_key=5)
def keygen(folder: Path = Path("keys")) -> None:
    """Make the keys: bus.key for every service, sdk.key for gateways, and sdk.pub for their clients.

    Args:
        folder: Where to write them. Keys that are there already are kept.
    """
    written = generate_keys(folder)
    print("\n".join(f"wrote {file}" for file in written) or f"{folder} has its keys already")


@app.command(group="Single services")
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
    files = ModelFiles(model, loading.revision, download_dir=loading.download_dir)
    welcome = Welcome(model=files.card(model, loading), settings=shared)
    run_service(Service(role="scheduler", process=process, bus=bus, welcome=welcome))


@app.command(group="Single services")
def gateway(
    *, gateway: Gateway = GatewaySettings(), bus: Bus = BusSettings(), process: Process = ProcessSettings()
) -> None:
    """Join a bus, and take requests over HTTP and from the SDK."""
    run_service(Service(role="gateway", process=process, bus=bus, gateway=gateway))


@app.command(group="Single services")
def tokenizer(
    *, source: Source = ModelSource(), bus: Bus = BusSettings(), process: Process = ProcessSettings()
) -> None:
    """Join a bus, and turn prompts into tokens."""
    run_service(Service(role="tokenizer", process=process, bus=bus, source=source))


@app.command(group="Single services")
def detokenizer(*, copy: Copy = ModelCopy(), bus: Bus = BusSettings(), process: Process = ProcessSettings()) -> None:
    """Join a bus, and turn tokens into text."""
    run_service(Service(role="detokenizer", process=process, bus=bus, source=ModelSource(**dict(copy))))


@app.command(group="Single services")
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


def main() -> None:
    # Compose passes an unset variable as an empty one, and Kubernetes sets NAME_PORT=tcp://... for each Service.
    for name, value in list(os.environ.items()):
        if name.startswith(PREFIX) and (not value or (name.endswith("_PORT") and "://" in value)):
            del os.environ[name]
    try:
        app(exit_on_error=False, print_error=False)
    except (CycloptsError, ValidationError) as error:
        print(f"tokenbus: {_explain_flags(error)}", file=sys.stderr)
        sys.exit(2)
    except (FatalError, TokenbusError) as error:
        sys.exit(f"tokenbus: {error}")


def _explain_flags(error: Exception) -> str:
    invalid = error if isinstance(error, ValidationError) else error.__cause__
    if not isinstance(invalid, ValidationError):
        return str(error)
    problem = invalid.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"--{str(problem['loc'][0]).replace('_', '-')} {problem['input']}: {message}" if problem["loc"] else message
