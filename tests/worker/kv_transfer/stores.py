"""Block stores over small tensors, with no model."""

import torch

from tokenbus_common.protocol.kv_transfer import BLOCK_HASH_BYTES, CacheUpdate, Fetch
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.batching.block_memory import BlockMemory
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.fetch_job import FetchJob

NUM_BLOCKS = 12
HASHES = [bytes([number]) * BLOCK_HASH_BYTES for number in range(NUM_BLOCKS)]


class Store(BlockStore):
    """Its blocks begin with random bytes. A piece has four of them."""

    def __init__(self, kv_format="same", rank=0):
        device = CpuDevice(WorkerSettings(threads=torch.get_num_threads()), index=None)
        self.tensors = [torch.randint(256, (NUM_BLOCKS, size), dtype=torch.uint8) for size in (1_000_000, 13)]
        super().__init__(device, {"full": BlockMemory(device, self.tensors, num_host_blocks=2)}, kv_format, rank)

    def block(self, index):
        return torch.cat([tensor[index] for tensor in self.tensors])

    def announce(self, hashes, tier="device", epoch=0, finishes=True):
        self.mirror.receive_step(CacheUpdate(epoch=epoch, hashes={"full": {tier: hashes}}))
        return self.mirror.finish_step() if finishes else None

    def new_job(self, connect=None, num_peer_steps=0):
        """A fetch of every hash, into the blocks in reverse."""
        blocks = {block_hash: NUM_BLOCKS - 1 - index for index, block_hash in enumerate(HASHES)}
        return FetchJob(Fetch(id=0, peers=[], num_peer_steps=num_peer_steps, blocks={"full": blocks}), self, connect)

    def fetch(self, connect=None):
        job = self.new_job(connect)
        job.run()
        return job.result

    def copied_from(self, source):
        """The indices of the hashes whose blocks are here as they are in the source."""
        return [index for index in range(NUM_BLOCKS) if self.block(NUM_BLOCKS - 1 - index).equal(source.block(index))]
