"""Running one service in this process. A service is imported only where it runs, so the light ones stay light."""

import gc
import os
import socket
import sys
import threading
from collections.abc import Iterable
from queue import SimpleQueue

from tokenbus_cli.process.setup import set_up_process
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import Core, ServiceLoop, run_hub
from tokenbus_common.logs import log
from tokenbus_common.model.opening import open_served_files
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.codec import Message
from tokenbus_common.protocol.control import HUB, AdaptersChanged, MemberInfo, Role, Welcome
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import (
    BusSettings,
    ModelSource,
    ProcessSettings,
    RankSettings,
    RecordSettings,
    Settings,
    WorkerSettings,
)
from tokenbus_common.tracing import flush_traces


class ServiceSpec(Settings):
    """All the settings of one process. A role reads only the groups that concern it."""

    role: Role
    process: ProcessSettings
    bus: BusSettings
    welcome: Welcome | None = None  # for the scheduler
    source: ModelSource = ModelSource()
    record: RecordSettings = RecordSettings()
    plan: GatewayPlan | None = None  # for the gateway, whose buses are in it
    worker: WorkerSettings = WorkerSettings()  # A scheduler reads only `disk_cache`.
    ranks: RankSettings = RankSettings()
    inherited_fields: frozenset[str] = frozenset()  # the worker's settings that were given for all models

    @property
    def drain_seconds(self) -> float:
        """How long the process may go on after SIGTERM."""
        return self.worker.drain_timeout if self.role == "worker" else 0


def run_service(
    spec: ServiceSpec, control_socket: socket.socket | None = None, later_specs: Iterable[ServiceSpec] = ()
) -> None:
    """Serve until SIGTERM or SIGINT. The other arguments are from the supervisor, and `later_specs` may block."""
    # Garbage collection takes a fifth of the time of importing and loading. The service loop turns it on again.
    gc.disable()
    set_up_process(spec.role, spec.process)
    heartbeater = Heartbeater(spec.process, control_socket)
    if spec.role == "scheduler":
        _run_scheduler(spec, later_specs, heartbeater)
    elif spec.plan:
        from tokenbus_gateway.server import run_gateway

        run_gateway(spec.plan, (later.plan for later in later_specs if later.plan), heartbeater)
    else:
        address = BusAddress.parse(spec.bus)
        ServiceLoop(spec.role, _create_core(spec, address), address, heartbeater).run(spec.drain_seconds)
    flush_traces()


def _run_scheduler(spec: ServiceSpec, later_specs: Iterable[ServiceSpec], heartbeater: Heartbeater) -> None:
    from tokenbus_scheduler.core import Scheduler
    from tokenbus_scheduler.kv_cache.epoch_file import EpochFile
    from tokenbus_scheduler.record.recorder import recording

    assert spec.welcome
    address = BusAddress.parse(spec.bus)
    own_messages: SimpleQueue[Message] = SimpleQueue()

    def follow_adapters() -> None:
        for later in later_specs:
            assert later.welcome
            own_messages.put(AdaptersChanged(adapters=later.welcome.model.adapters))

    threading.Thread(target=follow_adapters, name="adapters", daemon=True).start()
    member_info = MemberInfo(role="scheduler", id=HUB, host=socket.gethostname(), pid=os.getpid())
    log.info("opening the bus", bus=address.name, model=spec.welcome.model.name, encrypted=bool(address.key))
    welcome = spec.welcome
    if spec.worker.disk_cache:
        epoch_file = EpochFile(spec.worker.disk_cache, welcome.model.name)
        welcome = welcome.model_copy(update={"cache_epoch": epoch_file.read()})
        scheduler = Scheduler(welcome, member_info, store_epoch=epoch_file.write)
    else:
        scheduler = Scheduler(welcome, member_info)
    with recording(spec.record, welcome, member_info) as recorder:
        run_hub(scheduler, address, welcome.settings, heartbeater, own_messages, recorder)


def _create_core(spec: ServiceSpec, address: BusAddress) -> Core:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if spec.role == "worker":
        return _create_worker(spec, address)
    if spec.role == "tokenizer":
        return _create_tokenizer(spec)
    return _create_detokenizer(spec)


def _create_worker(spec: ServiceSpec, address: BusAddress) -> Core:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the lines of torch's profiler out of the log
    from tokenbus_worker.core import Worker

    return Worker(spec.source, spec.worker, spec.ranks, spec.inherited_fields, address)


def _create_tokenizer(spec: ServiceSpec) -> Core:
    # transformers imports torch if it can, which costs 2 s and 200 MB. Only a repository's own code may need torch.
    if not spec.source.trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tokenbus_tokenizer.core import Tokenizer

    return Tokenizer(spec.source)


def _create_detokenizer(spec: ServiceSpec) -> Core:
    from tokenbus_common.model.vocabulary import read_tokenizer
    from tokenbus_detokenizer.core import Detokenizer
    from tokenbus_detokenizer.token_bytes import TokenBytes

    def load_token_bytes(model: ModelInfo) -> TokenBytes:
        files = open_served_files(model, spec.source)
        return TokenBytes(read_tokenizer(files))

    return Detokenizer(load_token_bytes)
