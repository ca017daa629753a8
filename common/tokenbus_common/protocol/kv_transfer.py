"""What the scheduler and the workers exchange so that KV blocks outlive processes and move between them."""

from typing import Literal

from tokenbus_common.protocol.records import Record

BlockHash = bytes
BLOCK_HASH_BYTES = 20

# The blocks of full-attention layers, those of sliding-window layers, and snapshots of recurrent states.
CacheKind = Literal["full", "window", "state"]
Tier = Literal["device", "host", "disk"]
# By kind, tier and block: the hash of what the block holds, or None if it holds nothing that can be reused.
HashChanges = dict[CacheKind, dict[Tier, dict[int, BlockHash | None]]]


class CacheInventory(Record):
    """The cached blocks that a rank holds when it joins. In each tier the oldest comes first."""

    epoch: int = 0  # of the last `reset-cache` that the rank or its disk has seen
    hashes: dict[CacheKind, dict[Tier, dict[int, BlockHash]]] = {}
    has_disk: bool = False  # whether its disk cache is open


class DiskOpened(Record):
    """Rank to scheduler: the disk cache, which could not be had when the rank joined, holds these blocks."""

    type: Literal["disk_opened"] = "disk_opened"
    inventory: CacheInventory


class Fetch(Record):
    """Fill device blocks, once the step that carries this has finished. Every rank answers with a FetchDone."""

    id: int
    peers: list[str]  # by rank: the address to pull from. Empty for the group's own disk.
    num_peer_steps: int  # Until a peer has finished this many steps, a block that it lacks may be yet to come.
    blocks: dict[CacheKind, dict[BlockHash, int]]


class CacheUpdate(Record):
    """The part of a Step that concerns the cached blocks, in the order in which it applies."""

    cancelled_fetch_ids: list[int] = []  # These write no block after the step has arrived.
    epoch: int  # A rank with a lower one forgets every block.
    hashes: HashChanges  # A block loses its old hash at once, and has its new one when the step has finished.
    fetches: list[Fetch] = []


class FetchDone(Record):
    """Every rank to scheduler: the fetch writes no more."""

    type: Literal["fetch_done"] = "fetch_done"
    id: int
    missing: dict[CacheKind, list[BlockHash]]  # the blocks that were not filled
    seconds: float  # spent on copying, without the waits for steps
    failure: str | None = None  # why the source could not be asked for all blocks


class Draining(Record):
    """Worker to scheduler: this process has been asked to stop. It goes on working until it gets Drained."""

    type: Literal["draining"] = "draining"


class Drained(Record):
    """Scheduler to every rank: the group has no sequence left, and no other group reads its blocks."""

    type: Literal["drained"] = "drained"
