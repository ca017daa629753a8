"""What the worker's core sees of KV transfer: it reports each step's arrival and end, and passes the answers on."""

import math
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import zmq

from tokenbus_common.bus.address import BusAddress, Socket
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.control import HUB, Capacity, Ready
from tokenbus_common.protocol.kv_transfer import CacheUpdate, DiskOpened, Fetch
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.arithmetic import GIB
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.disk_cache import DiskCache
from tokenbus_worker.kv_transfer.fetch_job import FetchJob
from tokenbus_worker.kv_transfer.peer_client import PeerClient
from tokenbus_worker.kv_transfer.peer_server import PeerServer
from tokenbus_worker.startup.load import LoadedModel

NUM_FETCH_THREADS = 4
POLL_SECONDS = 0.002  # while a fetch runs


class KvTransfers:
    """With no `bus`, the worker exchanges no blocks with others."""

    def __init__(
        self, loaded: LoadedModel, store: BlockStore, bus: BusAddress | None, settings: WorkerSettings
    ) -> None:
        self._store = store
        self._bus = bus
        self._rank = loaded.registration.rank
        self._jobs: dict[int, FetchJob] = {}  # by id, from their step's arrival until they are answered or cancelled
        self._unstarted: deque[list[FetchJob]] = deque()  # those of each step that has not finished
        self._threads = ThreadPoolExecutor(NUM_FETCH_THREADS, "fetch")
        self._disk: DiskCache | None = None
        if settings.disk_cache:
            self._disk = DiskCache(settings.disk_cache, int(settings.disk_cache_gib * GIB), store, loaded)
        # A context of its own has an I/O thread of its own, so no piece is ahead of a step in a queue.
        self._context: zmq.Context[Socket] = zmq.Context()
        self._server = PeerServer(store, bus, self._context, settings) if bus else None

    @property
    def address(self) -> str:
        return self._server.address if self._server else ""

    def ready(self, capacity: Capacity) -> Ready:
        """The worker's Ready, with its disk's size and all that it has cached."""
        num_disk_blocks = self._disk.layout.num_blocks if self._disk else {}
        block_bytes = self._store.block_bytes
        update = {
            "num_disk_blocks": num_disk_blocks.get("full", 0),
            "num_other_disk_blocks": num_disk_blocks.get("window", 0) + num_disk_blocks.get("state", 0),
            "block_bytes": block_bytes["full"],
            "other_block_bytes": block_bytes["window"] + block_bytes["state"],
        }
        inventory = self._store.mirror.inventory(has_disk=self._disk is not None and self._disk.is_open)
        return Ready(capacity=capacity.model_copy(update=update), inventory=inventory)

    def receive_step(self, update: CacheUpdate | None) -> None:
        jobs = []
        if update:
            for fetch_id in update.cancelled_fetch_ids:
                if job := self._jobs.pop(fetch_id, None):
                    job.cancel()
            jobs = [self._add_job(fetch) for fetch in update.fetches]
        self._unstarted.append(jobs)
        self._store.mirror.receive_step(update)

    def finish_step(self) -> None:
        entries = self._store.mirror.finish_step()
        if self._disk:
            self._disk.write(entries)
        for job in self._unstarted.popleft():
            self._threads.submit(job.run)

    def tick(self) -> Outbox:
        results = [job.result for job in self._jobs.values() if job.result]
        for result in results:
            del self._jobs[result.id]
        outbox: Outbox = [(HUB, result) for result in results]
        mirror = self._store.mirror
        has_group_formed = mirror.num_finished_steps > 0
        if self._disk and has_group_formed and self._disk.open_if_claimed():
            outbox.append((HUB, DiskOpened(inventory=mirror.inventory(("disk",), has_disk=True))))
        return outbox

    def poll_timeout(self) -> float:
        return POLL_SECONDS if self._jobs else math.inf

    def reset(self, blocks_in_use: list[list[int]]) -> None:
        """The running sequences will come back, so the next scheduler should evict their blocks last."""
        for blocks in blocks_in_use:
            self._store.mirror.mark_recent(blocks)
        for job in self._jobs.values():
            job.cancel()
        self._jobs.clear()
        self._unstarted.clear()
        self._store.mirror.abandon_steps()

    def close(self, timeout: float) -> None:
        """Finish the disk's writes, for `timeout` seconds at most."""
        self.reset(blocks_in_use=[])
        if self._disk:
            self._disk.close(timeout)
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._server:
            self._server.close()
        self._context.term()

    def _add_job(self, fetch: Fetch) -> FetchJob:
        connect = None
        if fetch.peers and self._bus:
            largest_block_bytes = max(self._store.block_bytes.values())
            connect = partial(PeerClient, self._bus, self._context, fetch.peers[self._rank], largest_block_bytes)
        self._jobs[fetch.id] = FetchJob(fetch, self._store, connect)
        return self._jobs[fetch.id]
