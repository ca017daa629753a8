"""The copies that a step orders: KV blocks to and from host memory (CPU offload), and recurrent states."""

import numpy as np
import torch

from tokenbus_common.protocol.kv_transfer import CacheKind
from tokenbus_common.protocol.steps import Step
from tokenbus_worker.batching.block_memory import BlockMemory
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.layers.interface import CacheTensors

MAX_STAGED_BLOCKS = 32  # on the device, on their way to or from the host

Swaps = list[tuple[int, int]]  # (source, destination)


class BlockCopier:
    """Queues every copy in order with the device's other work, so the host waits for none."""

    def __init__(self, device: Device, cache: CacheTensors, num_host_blocks: int) -> None:
        self._device = device
        self._state_tensors = cache.states
        self.memories: dict[CacheKind, BlockMemory] = {
            "full": BlockMemory(device, cache.blocks, num_host_blocks),
            "window": BlockMemory(device, cache.window_blocks, num_host_blocks),
            "state": BlockMemory(device, cache.states, num_host_blocks=0),
        }

    def copy(self, step: Step) -> None:
        """Swap out, swap in, then copy states. The scheduler relies on this order."""
        self._swap(self.memories["full"], step.swaps_out, step.swaps_in)
        self._swap(self.memories["window"], step.window_swaps_out, step.window_swaps_in)
        for source, target in step.state_copies:
            for states in self._state_tensors:
                states[target] = states[source]

    def _swap(self, memory: BlockMemory, swaps_out: Swaps, swaps_in: Swaps) -> None:
        if not memory.block_bytes:
            return
        for start in range(0, len(swaps_out), MAX_STAGED_BLOCKS):
            self._swap_out(memory, swaps_out[start : start + MAX_STAGED_BLOCKS])
        for start in range(0, len(swaps_in), MAX_STAGED_BLOCKS):
            self._swap_in(memory, swaps_in[start : start + MAX_STAGED_BLOCKS])

    def _swap_out(self, memory: BlockMemory, swaps: Swaps) -> None:
        device_blocks, host_blocks = zip(*swaps, strict=True)
        staged = memory.gather(self._device.upload(np.array(device_blocks)))
        for host_block, contents in zip(host_blocks, staged, strict=True):
            memory.host_blocks[host_block].copy_(contents, non_blocking=True)

    def _swap_in(self, memory: BlockMemory, swaps: Swaps) -> None:
        host_blocks, device_blocks = zip(*swaps, strict=True)
        indices = self._device.upload(np.array(device_blocks))
        staged = torch.empty(len(swaps), memory.block_bytes, dtype=torch.uint8, device=indices.device)
        for host_block, contents in zip(host_blocks, staged, strict=True):
            contents.copy_(memory.host_blocks[host_block], non_blocking=True)
        memory.scatter(indices, staged)
