"""The copies that a step orders: KV blocks to and from host memory (CPU offload), and recurrent states."""

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.layers.interface import CacheTensors

# Blocks are staged on the device with all their layers side by side, so that a block crosses to the host in one copy.
MAX_STAGED_BLOCKS = 32


class BlockCopier:
    """Queues every copy in order with the device's other work, so the host waits for none."""

    def __init__(self, device: Device, cache: CacheTensors, num_host_blocks: int) -> None:
        self._state_tensors = cache.states
        self._full_swapper = _Swapper(device, cache.blocks, num_host_blocks)
        self._window_swapper = _Swapper(device, cache.window_blocks, num_host_blocks)

    def copy(self, step: Step) -> None:
        """Swap out, swap in, then copy states. The scheduler relies on this order."""
        self._full_swapper.swap(step.swaps_out, step.swaps_in)
        self._window_swapper.swap(step.window_swaps_out, step.window_swaps_in)
        for source, target in step.state_copies:
            for states in self._state_tensors:
                states[target] = states[source]


class _Swapper:
    """The host's blocks for one kind of layer. A model may have no layer of that kind."""

    def __init__(self, device: Device, kv_tensors: list[Tensor], num_host_blocks: int) -> None:
        self._device = device
        self._kv_tensors = [tensor.flatten(1).view(torch.uint8) for tensor in kv_tensors]  # [block, byte]
        self._bytes_per_tensor = [tensor.shape[1] for tensor in self._kv_tensors]
        self._block_bytes = sum(self._bytes_per_tensor)
        if num_host_blocks and kv_tensors:
            self._host_cache = device.host_memory((num_host_blocks, self._block_bytes))

    def swap(self, swaps_out: list[tuple[int, int]], swaps_in: list[tuple[int, int]]) -> None:
        if not self._kv_tensors:
            return
        for start in range(0, len(swaps_out), MAX_STAGED_BLOCKS):
            self._swap_out(swaps_out[start : start + MAX_STAGED_BLOCKS])
        for start in range(0, len(swaps_in), MAX_STAGED_BLOCKS):
            self._swap_in(swaps_in[start : start + MAX_STAGED_BLOCKS])

    def _swap_out(self, swaps: list[tuple[int, int]]) -> None:
        device_blocks, host_blocks = zip(*swaps, strict=True)
        indices = self._device.upload(np.array(device_blocks))
        staged = torch.cat([tensor.index_select(0, indices) for tensor in self._kv_tensors], dim=1)
        for host_block, contents in zip(host_blocks, staged, strict=True):
            self._host_cache[host_block].copy_(contents, non_blocking=True)

    def _swap_in(self, swaps: list[tuple[int, int]]) -> None:
        host_blocks, device_blocks = zip(*swaps, strict=True)
        indices = self._device.upload(np.array(device_blocks))
        staged = self._kv_tensors[0].new_empty(len(swaps), self._block_bytes)
        for host_block, contents in zip(host_blocks, staged, strict=True):
            contents.copy_(self._host_cache[host_block], non_blocking=True)
        for tensor, contents in zip(self._kv_tensors, staged.split(self._bytes_per_tensor, dim=1), strict=True):
            tensor.index_copy_(0, indices, contents)
