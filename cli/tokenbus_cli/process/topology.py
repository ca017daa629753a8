"""Which processes `tokenbus serve` and `tokenbus worker` start, and what they say when those are ready."""

import json
import shlex
import socket
from contextlib import ExitStack

from tokenbus_cli.process.service import Service
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.machine import cores
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.settings import GatewaySettings, RankSettings


def worker_processes(worker: Service, groups: int, ranks: int) -> list[Service]:
    """They share the cores evenly, and each claims a GPU of its own."""
    processes, settings = groups * ranks, worker.worker
    if processes > 1 and ":" in (settings.device or ""):
        raise FatalError(f"{processes} worker processes cannot share {settings.device}; leave the index out")
    settings = settings.model_copy(update={"threads": settings.threads or max(1, cores() // max(1, processes))})
    with ExitStack() as probes:
        ports = [probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(groups)]
    places = [RankSettings(rank=rank, world_size=ranks, master_port=port) for port in ports for rank in range(ranks)]
    return [worker.model_copy(update={"worker": settings, "ranks": place}) for place in places]


def announce(model: ModelInfo, gateway: GatewaySettings, json_output: bool) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(gateway.host, gateway.host)
    host = f"[{host}]" if ":" in host else host
    http, sdk = (
        f"{'https' if gateway.ssl_certfile else 'http'}://{host}:{gateway.port}",
        f"tcp://{host}:{gateway.zmq_port}",
    )
    if json_output:
        log.info("ready", model=model.name, http=http, sdk=sdk)
        return
    text = "The capital of France is"
    route, body = (
        ("embeddings", {"input": text})
        if model.is_embedding_model
        else ("completions", {"prompt": text, "max_tokens": 16})
    )
    key = ' -H "Authorization: Bearer $KEY"' if gateway.api_key else ""
    print(
        f"\ntokenbus is serving {model.name}\n  HTTP  {http} (with a live page)\n  SDK   {sdk}\n\nTry it:\n"
        f"  curl {http}/v1/{route}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}\n",
        flush=True,
    )
