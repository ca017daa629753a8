"""What the formats share: small integers packed in int32 words, and scales that cover blocks of a matrix."""

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.formats.interface import StoredLayer
from tokenbus_worker.weights.quantization.grouping import regroup
from tokenbus_worker.weights.quantization.weight import QuantizedWeight


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """[rows, words] in int32 to [rows, codes] in uint8, from each word's lowest bits up."""
    octets = packed.reshape(-1).contiguous().view(torch.uint8).view(len(packed), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def group_count(layer: StoredLayer, group_size: int) -> int:
    return 1 if group_size == -1 else -(-layer.inputs // group_size)


def read_owners(layer: StoredLayer, group_size: int, part: str | None = None) -> Tensor:
    """[inputs]: the group of each. They are in order, unless a part lists them."""
    if part is None:
        return torch.arange(layer.inputs) // (layer.inputs if group_size == -1 else group_size)
    owners, groups = layer.read(part, (layer.inputs,)), group_count(layer, group_size)
    if owners.min() < 0 or owners.max() >= groups:
        raise FatalError(f"{layer.name}.{part} names groups other than the {groups} that group_size gives")
    return owners


def integer_weight(
    layer: StoredLayer, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor, owners: Tensor
) -> QuantizedWeight:
    scales = scales.half()
    if not scales.isfinite().all():
        raise FatalError(f"{layer.name} has scales that fp16 cannot hold")
    return regroup("int4" if bits == 4 else "int8", codes, scales, zeros.half(), owners)


def read_scales(layer: StoredLayer, part: str, block: tuple[int, int]) -> Tensor:
    """[outputs, groups] in fp32, from one scale for each block of [rows, columns]. The last blocks may be short."""
    grid = (-(-layer.outputs // block[0]), -(-layer.inputs // block[1]))
    flat = [grid[:1]] * (grid[1] == 1) + [()] * (grid == (1, 1))
    scales = layer.read(part, grid, *flat)
    if not scales.is_floating_point():
        raise FatalError(f"{layer.name}.{part} has the type {scales.dtype}, but scales must be floats")
    return scales.float().reshape(grid).repeat_interleave(block[0], 0)[: layer.outputs]
