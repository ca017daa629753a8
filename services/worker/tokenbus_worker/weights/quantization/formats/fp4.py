"""The formats with 4-bit floats (e2m1): MXFP4 as gpt-oss stores it, and NVFP4."""

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.formats.interface import LayerShape, QuantFormat, ScaleBlock, StoredLayer
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

MXFP4_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16


class Mxfp4Format(QuantFormat):
    """A power of two scales every group."""

    @property
    def quant_type(self) -> QuantType:
        return "fp4"

    @property
    def qweight_suffix(self) -> str:
        return "blocks"

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        return ScaleBlock.per_group(layer, MXFP4_GROUP_SIZE)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        grid = (layer.out_features, _count_whole_groups(layer, MXFP4_GROUP_SIZE))
        blocks = layer.read("blocks", (*grid, MXFP4_GROUP_SIZE // 2), dtype=torch.uint8)
        scales = layer.read("scales", grid, dtype=torch.uint8).contiguous().view(torch.float8_e8m0fnu)
        return QuantizedWeight("fp4", _unpack_nibbles(blocks), scales, zeros=None, in_features=layer.in_features)


def read_nvfp4(layer: StoredLayer, qweight_suffix: str, global_scale: Tensor) -> QuantizedWeight:
    """An fp8 number scales every group, and `global_scale` all of them. Their product is kept in fp32."""
    grid = (layer.out_features, _count_whole_groups(layer, NVFP4_GROUP_SIZE))
    packed = layer.read(qweight_suffix, (layer.out_features, layer.in_features // 2), dtype=torch.uint8)
    scales = layer.read("weight_scale", grid, dtype=torch.float8_e4m3fn).float() * global_scale.float()
    return QuantizedWeight("fp4", _unpack_nibbles(packed), scales, zeros=None, in_features=layer.in_features)


def _count_whole_groups(layer: StoredLayer, group_size: int) -> int:
    if layer.in_features % group_size != 0:
        raise FatalError(f"{layer.name} has {layer.in_features} inputs, but its format needs groups of {group_size}")
    return layer.in_features // group_size


def _unpack_nibbles(packed: Tensor) -> Tensor:
    """To [out_features, in_features]. A byte's low half comes first."""
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1)
