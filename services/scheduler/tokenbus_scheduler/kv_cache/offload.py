"""A group's KV blocks in two tiers, device and host, and the swaps between them.

A worker makes all of a step's swaps out at once, then all its swaps in, and then computes. So a block can go out and
come back in one step, but a host block that a step reads must not be written by it.
"""

from tokenbus_common.protocol.control import Capacity
from tokenbus_scheduler.kv_cache.block_pool import BlockPool

Copies = list[tuple[int, int]]  # (from, to)


class TieredBlockPool:
    """A block that is swapped in stays on the host too, so that its next eviction needs no copy."""

    def __init__(self, capacity: Capacity) -> None:
        self.device = BlockPool(capacity.num_blocks, self._swap_out if capacity.num_host_blocks else None)
        self.host = BlockPool(capacity.num_host_blocks)
        self._out: dict[int, int] = {}  # by host block: a step that overruns the tier makes only the last copy to each
        self._in: Copies = []  # their host blocks are held until the step is sent

    def __contains__(self, key: bytes) -> bool:
        return key in self.device or key in self.host

    def claim(self, hits: list[bytes], length: int) -> list[int]:
        """A table of `length` blocks that begins with those cached ones."""
        # Every hit is held before any block is taken, since taking one evicts in both tiers.
        on_device = {key: self.device.acquire_cached(key) for key in hits if key in self.device}
        on_host = {key: self.host.acquire_cached(key) for key in hits if key not in on_device}
        for key, host_block in on_host.items():
            block = on_device[key] = self.device.allocate()
            self.device.set_hash(block, key)
            self._in.append((host_block, block))
        return [on_device[key] for key in hits] + [self.device.allocate() for _ in range(length - len(hits))]

    def drain(self) -> tuple[Copies, Copies]:
        """The swaps out and in, for a step that is being sent."""
        swaps = [(block, host_block) for host_block, block in self._out.items()], self._in
        self.host.release([host_block for host_block, _ in self._in])
        self._out, self._in = {}, []
        return swaps

    def _swap_out(self, block: int, key: bytes) -> None:
        if self.host.free and (host_block := self.host.store(key)) is not None:
            self._out[host_block] = block
