"""The copies that a step orders: of KV blocks to and from host memory, and within the state cache."""

import numpy as np
import torch

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.layers.interface import CacheTensors

AT_ONCE = 32  # blocks, which are gathered on the device so that each crosses to the host in one piece


class BlockCopier:
    """All are queued in order with the device's other work, so the host waits for none."""

    def __init__(self, device: Device, memory: CacheTensors, host_blocks: int) -> None:
        self._device, self._states = device, memory.states
        self._parts = [tensor.flatten(1).view(torch.uint8) for tensor in memory.blocks]
        self._widths = [part.shape[1] for part in self._parts]
        self._host = device.host_memory((host_blocks, sum(self._widths))) if host_blocks else torch.empty(0)

    def apply(self, step: Step) -> None:
        for start in range(0, len(step.swaps_out), AT_ONCE):
            blocks, host_blocks = zip(*step.swaps_out[start : start + AT_ONCE], strict=True)
            index = self._device.upload(np.array(blocks))
            gathered = torch.cat([part.index_select(0, index) for part in self._parts], dim=1)
            for host_block, contents in zip(host_blocks, gathered, strict=True):
                self._host[host_block].copy_(contents, non_blocking=True)
        for start in range(0, len(step.swaps_in), AT_ONCE):
            host_blocks, blocks = zip(*step.swaps_in[start : start + AT_ONCE], strict=True)
            index = self._device.upload(np.array(blocks))
            gathered = self._parts[0].new_empty(len(blocks), sum(self._widths))
            for host_block, contents in zip(host_blocks, gathered, strict=True):
                contents.copy_(self._host[host_block], non_blocking=True)
            for part, contents in zip(self._parts, gathered.split(self._widths, dim=1), strict=True):
                part.index_copy_(0, index, contents)
        for source, target in step.state_copies:
            for states in self._states:
                states[target] = states[source]
