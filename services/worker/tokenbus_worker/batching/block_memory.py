"""One kind of cached block as a row of bytes with all its layers side by side, so that it moves in one copy."""

import torch
from torch import Tensor

from tokenbus_worker.devices.interface import Device

WORD = torch.int64  # torch copies by the element, so the widest type is the fastest


class BlockMemory:
    """`tensors` are each [num_blocks, ...]. There may be none, for a kind of layer that the model lacks."""

    def __init__(self, device: Device, tensors: list[Tensor], num_host_blocks: int) -> None:
        rows = [tensor.flatten(1).view(torch.uint8) for tensor in tensors]  # [block, byte]
        self.block_bytes = sum(tensor.shape[1] for tensor in rows)
        fits_words = all(
            tensor.shape[1] % WORD.itemsize == tensor.storage_offset() % WORD.itemsize == 0 for tensor in rows
        )
        self._dtype = WORD if fits_words else torch.uint8
        self._tensors = [tensor.view(self._dtype) for tensor in rows]
        self._widths = [tensor.shape[1] for tensor in self._tensors]
        if num_host_blocks and tensors:
            self.host_blocks = device.host_memory((num_host_blocks, self.block_bytes))

    def gather(self, blocks: Tensor) -> Tensor:
        """The device's blocks with these indices, as [block, byte] on the device."""
        return torch.cat([tensor.index_select(0, blocks) for tensor in self._tensors], dim=1).view(torch.uint8)

    def scatter(self, blocks: Tensor, contents: Tensor) -> None:
        """The reverse of `gather`."""
        parts = contents.view(self._dtype).split(self._widths, dim=1)
        for tensor, part in zip(self._tensors, parts, strict=True):
            tensor.index_copy_(0, blocks, part)
