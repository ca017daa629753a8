"""Matrices of e4m3 numbers. Activations are never quantized here, so their scales go unused."""

from typing import Literal

import torch
from pydantic import PositiveInt

from tokenbus_worker.weights.quantization.formats.interface import QuantFormat, StoredLayer
from tokenbus_worker.weights.quantization.formats.packing import read_owners, read_scales
from tokenbus_worker.weights.quantization.grouping import regroup
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType


class _E4m3(QuantFormat):
    @property
    def quant_type(self) -> QuantType:
        return "fp8"

    @property
    def codes_name(self) -> str:
        return "weight"


class Fp8(_E4m3):
    """A scale for each tensor, or for each block."""

    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"
    activation_scheme: Literal["static", "dynamic"] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        part = "weight_scale_inv" if layer.has("weight_scale_inv") else "weight_scale"  # both multiply
        return read_fp8(layer, part, self.weight_block_size or (layer.outputs, layer.inputs))


class FbgemmFp8(_E4m3):
    """A scale for each row."""

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        return read_fp8(layer, "weight_scale", (1, layer.inputs))


def read_fp8(layer: StoredLayer, scales: str, block: tuple[int, int]) -> QuantizedWeight:
    codes = layer.read("weight", (layer.outputs, layer.inputs), dtype=torch.float8_e4m3fn).view(torch.uint8)
    return regroup("fp8", codes, read_scales(layer, scales, block), None, read_owners(layer, block[1]))
