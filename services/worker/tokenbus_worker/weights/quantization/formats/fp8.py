"""The formats with FP8 (e4m3) weights. Stored scales for activations are not read, since a backend finds its own."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import PositiveInt

from tokenbus_worker.weights.quantization.formats.interface import LayerShape, QuantFormat, ScaleBlock, StoredLayer
from tokenbus_worker.weights.quantization.formats.scales import read_block_scales, sequential_g_idx
from tokenbus_worker.weights.quantization.grouping import regroup
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType


class _BaseFp8Format(QuantFormat):
    @property
    def quant_type(self) -> QuantType:
        return "fp8"

    @property
    def qweight_suffix(self) -> str:
        return "weight"


class Fp8Format(_BaseFp8Format):
    """One scale per tensor, or per block of `weight_block_size`."""

    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Literal["static", "dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        return ScaleBlock(*self.weight_block_size) if self.weight_block_size else ScaleBlock.per_tensor(layer)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        # Despite its name, weight_scale_inv multiplies the weights, just as weight_scale does.
        scale_suffix = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"
        return read_fp8(layer, scale_suffix, self.scale_block(layer))


class FbgemmFp8Format(_BaseFp8Format):
    """One scale per output channel."""

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        return ScaleBlock.per_channel(layer)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        return read_fp8(layer, "weight_scale", self.scale_block(layer))


def read_fp8(layer: StoredLayer, scale_suffix: str, block: ScaleBlock) -> QuantizedWeight:
    qweight = layer.read("weight", (layer.out_features, layer.in_features), dtype=torch.float8_e4m3fn)
    scales = read_block_scales(layer, scale_suffix, block)
    g_idx = sequential_g_idx(layer, block.num_columns)
    weight = regroup("fp8", qweight.view(torch.uint8), scales, zeros=None, g_idx=g_idx)
    return replace(weight, has_channel_scales=scales.shape[1] == 1)
