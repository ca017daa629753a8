"""Resident memory over 100,000 requests: of the light services, and of a real worker's core with a tiny model.

python -m benchmarks.memory [services] [worker]
"""

import json
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.light_server import light_server, service_processes
from benchmarks.local_bus import LocalBus
from benchmarks.server import Server
from benchmarks.table import print_header, print_row
from tokenbus import Client
from tokenbus_cli.bench.load import Load
from tokenbus_cli.bench.run import run_load
from tokenbus_cli.bench.wording import Wording
from tokenbus_common.logs import configure_logging
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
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

NUM_ROUNDS = 5
NUM_REQUESTS_PER_ROUND = 20_000
CONCURRENCY = 128
LOAD = Load(requests=NUM_REQUESTS_PER_ROUND // 4, concurrency=CONCURRENCY, prompt_tokens=(16, 64), reply_tokens=(2, 12))
TINY_CONFIG = {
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
SAMPLING_VARIANTS: list[dict[str, object]] = [
    {"temperature": 0},
    {"top_p": 0.9},
    {"repetition_penalty": 1.2, "logit_bias": {5: 2}},
    {"logprobs": 2},
]


def print_memory_after_each_round(processes: dict[str, psutil.Process], serve_round: Callable[[], None]) -> None:
    print_header("requests", *(f"{name}, MiB" for name in processes))
    for num_rounds in range(1, NUM_ROUNDS + 1):
        serve_round()
        sizes = [f"{process.memory_info().rss / 2**20:.1f}" for process in processes.values()]
        print_row(f"{num_rounds * NUM_REQUESTS_PER_ROUND:,}", *sizes)


def abandon_streams(server: Server) -> None:
    """Open LOAD's number of SDK streams, and leave each after its first token."""
    batch = replace(LOAD, requests=100)
    with Client(server.sdk_url) as client:
        for _ in range(LOAD.requests // batch.requests):
            streams = [client.stream(job.prompt, max_tokens=1000) for job in batch.jobs(random.Random())]
            for stream in streams:
                with stream:
                    next(stream)


def services() -> None:
    """A quarter each of HTTP completions, HTTP chats, SDK requests, and SDK streams that are abandoned."""

    def serve_round() -> None:
        run_load(server.http_url, LOAD)
        run_load(server.http_url, LOAD, wording=Wording("chat", fields={"stop": ["no such text"]}))
        run_load(server.sdk_url, LOAD, wording=Wording("text"))
        abandon_streams(server)

    with light_server() as server:
        processes = service_processes(server)
        processes["supervisor"] = psutil.Process(server.pid)
        print_memory_after_each_round(processes, serve_round)


def worker() -> None:
    """The scheduler's core is in the same process, so its memory counts too."""
    from tokenbus_worker.core import Worker  # torch takes seconds to import

    rng = random.Random(0)
    load = replace(LOAD, requests=NUM_REQUESTS_PER_ROUND, token_ids=(0, 300))

    def serve_round() -> None:
        for job in load.jobs(rng):
            fields = {"max_tokens": job.length, "seed": rng.getrandbits(63), **rng.choice(SAMPLING_VARIANTS)}
            bus.submit(job.prompt, SamplingParams.model_validate(fields))
            while len(bus.scheduler.sequences) > CONCURRENCY:
                bus.deliver_next()

    configure_logging("worker", ProcessSettings(log_level="error"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(TINY_CONFIG))
        model_info = read_model_info(ModelFiles(folder, None), "tiny", ModelSettings(load_format="random"))
        core = Worker(ModelSource(), WorkerSettings(device="cpu", threads=1, kv_cache_tokens=16384), RankSettings())
        bus = LocalBus(Welcome(model=model_info, settings=SharedSettings()), {"worker": core})
        print_memory_after_each_round({"worker": psutil.Process()}, serve_round)


PARTS = {"services": services, "worker": worker}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
