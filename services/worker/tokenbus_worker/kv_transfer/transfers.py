"""What the worker's core sees of KV transfer: it reports each step's arrival and end, and passes the answers on."""

import math
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import zmq

from tokenbus_common.bus.address import BusAddress, Socket
from tokenbus_common.bus.connection import BlamelessRejoinError
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.control import HUB, Capacity, Ready
from tokenbus_common.protocol.kv_transfer import CacheUpdate, Fetch
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.kv_transfer.block_store import BlockStore
from tokenbus_worker.kv_transfer.disk_cache import DiskCache
from tokenbus_worker.kv_transfer.fetch_job import FetchJob
from tokenbus_worker.kv_transfer.peer_client import PeerClient
from tokenbus_worker.kv_transfer.peer_server import PeerServer
from tokenbus_worker.startup.load import LoadedModel
from tokenbus_worker.startup.memory import GIB

NUM_FETCH_THREADS = 4
POLL_SECONDS = 0.002  # while a fetch runs
CLAIM_INTERVAL_SECONDS = 2.0  # while the disk cache cannot be had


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
        self._next_claim_time = 0.0
        self._disk: DiskCache | None = None
        if settings.disk_cache:
            self._disk = DiskCache(settings.disk_cache, int(settings.disk_cache_gib * GIB), store, loaded)
            try:
                self._disk.claim()
            except OSError as error:
                raise FatalError(f"--disk-cache: cannot use {settings.disk_cache}: {error.strerror}") from None
        # A context of its own has an I/O thread of its own, so no piece is ahead of a step in a queue.
        self._context: zmq.Context[Socket] = zmq.Context()
        self._server = PeerServer(store, bus, self._context, settings) if bus else None

    @property
    def address(self) -> str:
        return self._server.address if self._server else ""

    def ready(self, capacity: Capacity) -> Ready:
        """The worker's Ready, with its disk's size and all that it has cached."""
        if self._disk:
            self._disk.open()
        num_disk_blocks = self._disk.num_blocks if self._disk else {}
        block_bytes = self._store.block_bytes
        update = {
            "num_disk_blocks": num_disk_blocks.get("full", 0),
            "num_other_disk_blocks": num_disk_blocks.get("window", 0) + num_disk_blocks.get("state", 0),
            "block_bytes": block_bytes["full"],
            "other_block_bytes": block_bytes["window"] + block_bytes["state"],
        }
        return Ready(capacity=capacity.model_copy(update=update), inventory=self._store.mirror.inventory())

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

    def tick(self, now: float) -> Outbox:
        """Raises BlamelessRejoinError once the disk cache has become free, since only a Ready can announce it."""
        if self._disk and not self._disk.is_claimed and now >= self._next_claim_time:
            self._next_claim_time = now + CLAIM_INTERVAL_SECONDS
            self._claim_again(self._disk)
        results = [job.result for job in self._jobs.values() if job.result]
        for result in results:
            del self._jobs[result.id]
        return [(HUB, result) for result in results]

    def poll_timeout(self) -> float:
        return POLL_SECONDS if self._jobs else math.inf

    def reset(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        self._jobs.clear()
        self._unstarted.clear()
        self._store.mirror.abandon_steps()

    def close(self, timeout: float) -> None:
        """Finish the disk's writes, for `timeout` seconds at most."""
        self.reset()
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

    def _claim_again(self, disk: DiskCache) -> None:
        try:
            if disk.claim():
                raise BlamelessRejoinError("the disk cache has become free")
        except OSError as error:
            log.warning("the disk cache cannot be used", cause=str(error))
            self._disk = None
