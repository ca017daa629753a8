"""Resident memory over 100,000 requests: of the light services, and of a real worker's core with a tiny model.

python -m benchmarks.memory [services] [worker]
"""

import json
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.light_server import light_server
from benchmarks.local_bus import LocalBus
from tokenbus import Client
from tokenbus_cli.bench.load import Load
from tokenbus_cli.bench.run import run_load
from tokenbus_cli.bench.wording import Wording
from tokenbus_common.logs import configure_logging
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.settings import (
    ModelSettings,
    ModelSource,
    ProcessSettings,
    RankSettings,
    SharedSettings,
    WorkerSettings,
)

PARTS, REQUESTS = 5, 20_000  # in each part
LOAD = Load(REQUESTS // 4, 128, (16, 64), (2, 12))
TINY = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "eos_token_id": 319,
}
STYLES: list[dict[str, object]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"repetition_penalty": 1.2, "logit_bias": {5: 2}},
    {"logprobs": 2},
]


def watch(processes: dict[str, psutil.Process], serve_part: Callable[[], None]) -> None:
    print(f"| requests | {', MiB | '.join(processes)}, MiB |\n{'|---' * (1 + len(processes))}|")
    for part in range(1, PARTS + 1):
        serve_part()
        sizes = " | ".join(f"{process.memory_info().rss / 2**20:.1f}" for process in processes.values())
        print(f"| {part * REQUESTS:,} | {sizes} |", flush=True)


def services() -> None:
    """A quarter each of HTTP completions, HTTP chats, SDK requests, and SDK streams that are left after a token."""

    def serve_part() -> None:
        run_load(server.http, LOAD)
        run_load(server.http, LOAD, wording=Wording("chat", fields={"stop": ["no such text"]}))
        run_load(server.sdk, LOAD, wording=Wording("text"))
        with Client(server.sdk) as client:
            for _ in range(LOAD.requests // 100):
                jobs = replace(LOAD, requests=100).jobs(random.Random())
                for stream in [client.stream(job.prompt, max_tokens=1000) for job in jobs]:
                    with stream:
                        next(stream)

    with light_server() as server:
        watch({role: process for role, process in server.processes.items() if role != "worker"}, serve_part)


def worker() -> None:
    """The scheduler's core is in the same process, so its memory counts too."""
    from tokenbus_worker.core import Worker  # torch takes seconds to import

    def serve_part(bus: LocalBus) -> None:
        for job in replace(LOAD, requests=REQUESTS, token_ids=(0, 300)).jobs(rng):
            fields = {"max_tokens": job.length, "seed": rng.getrandbits(63), **rng.choice(STYLES)}
            bus.submit(job.prompt, SamplingParams.model_validate(fields))
            while len(bus.scheduler.sequences) > 128:
                bus.turn()

    configure_logging("worker", ProcessSettings(log_level="error"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY))
        card = ModelFiles(folder, None).model_info("tiny", ModelSettings(load_format="random"))
        core = Worker(ModelSource(), WorkerSettings(device="cpu", threads=1, kv_cache_tokens=16384), RankSettings())
        bus, rng = LocalBus(Welcome(model=card, settings=SharedSettings()), {"worker": core}), random.Random(0)
        watch({"worker": psutil.Process()}, partial(serve_part, bus))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("services", "worker"):
        {"services": services, "worker": worker}[name]()
