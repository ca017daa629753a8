"""Running one service in this process. Each is imported only when it is the one, so the light ones stay light."""

import gc
import os
import socket
import sys

from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.heartbeat import Heartbeater
from tokenbus_common.bus.service_loop import Core, ServiceLoop, run_hub
from tokenbus_common.logs import configure_logging, log
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import HUB, MemberInfo, Role, Welcome
from tokenbus_common.settings import (
    BusSettings,
    GatewaySettings,
    ModelSource,
    ProcessSettings,
    RankSettings,
    Settings,
    WorkerSettings,
)
from tokenbus_common.tracing import flush_traces


class Service(Settings):
    """All that one process is told. Each role reads its own groups."""

    role: Role
    process: ProcessSettings
    bus: BusSettings
    welcome: Welcome | None = None
    source: ModelSource = ModelSource()
    gateway: GatewaySettings = GatewaySettings()
    worker: WorkerSettings = WorkerSettings()
    ranks: RankSettings = RankSettings()


def run_service(service: Service, lifeline: socket.socket | None = None) -> None:
    gc.disable()  # until the shell finds it ready: collecting takes a fifth of the time of importing and loading
    configure_logging(service.role, service.process)
    address, pulse = BusAddress.parse(service.bus), Heartbeater(service.process, lifeline)
    if service.welcome:
        from tokenbus_scheduler.core import Scheduler

        pulse.shared = service.welcome.settings
        own = MemberInfo(role="scheduler", id=HUB, host=socket.gethostname(), pid=os.getpid())
        log.info("opening the bus", bus=address.name, model=service.welcome.model.name, encrypted=bool(address.key))
        run_hub(Scheduler(service.welcome, own), address, pulse)
    elif service.role == "gateway":
        from tokenbus_gateway.server import run_gateway

        run_gateway(service.gateway, address, pulse)
    else:
        ServiceLoop(service.role, _core(service), address, pulse).run()
    flush_traces()


def _core(service: Service) -> Core:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if service.role == "worker":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler writes lines of its own into the log
        from tokenbus_worker.core import Worker

        return Worker(service.source, service.worker, service.ranks)
    if service.role == "tokenizer":
        if not service.source.trust_remote_code:  # a repository's code may need it
            sys.modules["torch"] = None  # type: ignore[assignment]  # else transformers imports it: 2 s and 200 MB
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        from tokenbus_tokenizer.core import Tokenizer

        return Tokenizer(service.source)
    from tokenbus_common.model.vocabulary import read_tokenizer
    from tokenbus_detokenizer.core import Detokenizer
    from tokenbus_detokenizer.token_bytes import TokenBytes

    return Detokenizer(lambda model: TokenBytes(read_tokenizer(ModelFiles.matching(model, service.source))))
