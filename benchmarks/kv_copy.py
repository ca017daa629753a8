"""How fast KV blocks go from one idle worker process to another on this host, from device memory to device memory.

The blocks have Llama-3.1-8B's shape, or SmolLM2-135M's. The source is a process of its own.

python -m benchmarks.kv_copy
"""

import multiprocessing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
import zmq

from benchmarks.table import print_header, print_row
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.bus.keys import generate_keys
from tokenbus_common.protocol.kv_transfer import BLOCK_HASH_BYTES, Fetch
from tokenbus_common.settings import BusSettings, WorkerSettings
from tokenbus_worker.batching.block_memory import BlockMemory
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.fetch_job import FetchJob
from tokenbus_worker.kv_transfer.mirror import CachedBlock
from tokenbus_worker.kv_transfer.peer_client import PeerClient
from tokenbus_worker.kv_transfer.peer_server import PeerServer

NUM_BLOCKS = 250  # 4,000 tokens
NUM_ROUNDS = 5
SHAPES = {"Llama-3.1-8B": (64, 32 << 10), "SmolLM2-135M": (60, 6336)}  # tensors, and the bytes of a block in each
BLOCKS = {block.to_bytes(BLOCK_HASH_BYTES): block for block in range(NUM_BLOCKS)}


def new_store(shape: str) -> BlockStore:
    device = CpuDevice(WorkerSettings(threads=1), index=None)
    num_tensors, num_bytes = SHAPES[shape]
    tensors = [device.zeros((NUM_BLOCKS, num_bytes), torch.uint8).fill_(1) for _ in range(num_tensors)]
    return BlockStore(device, {"full": BlockMemory(device, tensors, num_host_blocks=0)}, group_format="", rank=0)


def serve_blocks(shape: str, bus: BusSettings, pipe: Connection) -> None:
    store = new_store(shape)
    for block_hash, block in BLOCKS.items():
        store.mirror.add(CachedBlock("full", "device", block, block_hash, is_written=True))
    server = PeerServer(store, BusAddress.parse(bus), zmq.Context(), WorkerSettings())
    pipe.send(server.address)
    pipe.recv()


def gigabytes_per_second(shape: str, bus: BusSettings) -> float:
    spawning = multiprocessing.get_context("spawn")
    pipe, source_pipe = spawning.Pipe()
    source = spawning.Process(target=serve_blocks, args=(shape, bus, source_pipe), daemon=True)
    source.start()
    store = new_store(shape)
    block_bytes = store.block_bytes["full"]
    connect = partial(PeerClient, BusAddress.parse(bus), zmq.Context.instance(), pipe.recv(), block_bytes)
    seconds = []
    for _ in range(NUM_ROUNDS):
        job = FetchJob(Fetch(id=0, peers=[], num_peer_steps=0, blocks={"full": BLOCKS}), store, connect)
        job.run()
        assert job.result
        assert not job.result.missing["full"], job.result.failure
        seconds.append(job.result.seconds)
    source.kill()
    return NUM_BLOCKS * block_bytes / median(seconds) / 1e9


def main() -> None:
    with TemporaryDirectory() as folder:
        generate_keys(Path(folder))
        buses = {
            "ipc": BusSettings(bus=f"ipc://{folder}"),
            "tcp": BusSettings(bus="tcp://127.0.0.1:5600"),
            "tcp with CURVE": BusSettings(bus="tcp://127.0.0.1:5600", bus_key=Path(folder) / "bus.key"),
        }
        print_header("GB/s", *buses)
        for shape in SHAPES:
            print_row(shape, *(f"{gigabytes_per_second(shape, bus):.2f}" for bus in buses.values()))


if __name__ == "__main__":
    main()
