"""Reading a layer's scales and `g_idx`, which the formats store in the same ways."""

import math

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.formats.interface import PER_CHANNEL, LayerShape, ScaleBlock, StoredLayer
from tokenbus_worker.weights.quantization.grouping import regroup
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType


def read_block_scales(layer: StoredLayer, suffix: str, block: ScaleBlock) -> Tensor:
    """Read one scale for every block, and repeat them to [out_features, num_groups] in fp32."""
    num_row_blocks = math.ceil(layer.out_features / block.num_rows)
    num_groups = math.ceil(layer.in_features / block.num_columns)
    grid = (num_row_blocks, num_groups)
    allowed_shapes: list[tuple[int, ...]] = [grid]
    if num_groups == 1:
        allowed_shapes.append((num_row_blocks,))
    if grid == (1, 1):
        allowed_shapes.append(())

    scales = layer.read(suffix, *allowed_shapes)
    if not scales.is_floating_point():
        raise FatalError(f"{layer.name}.{suffix} has the type {scales.dtype}, but scales must be floats")
    return scales.float().reshape(grid).repeat_interleave(block.num_rows, dim=0)[: layer.out_features]


def count_groups(layer: StoredLayer, group_size: int) -> int:
    return 1 if group_size == PER_CHANNEL else math.ceil(layer.in_features / group_size)


def sequential_g_idx(layer: LayerShape, group_size: int) -> Tensor:
    """[in_features]: the group of every input feature, in a layer without act-order."""
    if group_size == PER_CHANNEL:
        group_size = layer.in_features
    return torch.arange(layer.in_features) // group_size


def read_g_idx(layer: StoredLayer, suffix: str, group_size: int) -> Tensor:
    """[in_features]: the group of every input feature, as the checkpoint lists it."""
    g_idx = layer.read(suffix, (layer.in_features,))
    num_groups = count_groups(layer, group_size)
    if g_idx.min() < 0 or g_idx.max() >= num_groups:
        raise FatalError(f"{layer.name}.{suffix} names groups other than the {num_groups} that group_size gives")
    return g_idx


def build_integer_weight(
    layer: StoredLayer, quant_type: QuantType, *, qweight: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor
) -> QuantizedWeight:
    """`regroup`, with the scales and the zeros converted to the fp16 that integer weights have."""
    scales = scales.half()
    if not scales.isfinite().all():
        raise FatalError(f"{layer.name} has scales that fp16 cannot hold")
    return regroup(quant_type, qweight, scales, zeros.half(), g_idx)
