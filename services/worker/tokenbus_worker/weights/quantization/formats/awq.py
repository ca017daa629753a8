"""AutoAWQ's "gemm" layout: four bits, packed along the outputs in an interleaved order."""

from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor

from tokenbus_worker.weights.quantization.formats.interface import GroupSize, QuantFormat, StoredLayer, Unset
from tokenbus_worker.weights.quantization.formats.packing import group_count, integer_weight, read_owners, unpack, words
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

Gemm = Annotated[Literal["gemm"] | None, BeforeValidator(lambda name: name and str(name).lower())]


class Awq(QuantFormat):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: Literal[True] = True
    version: Gemm = None
    format: Gemm = None  # GPTQModel's and transformers' names for the version
    checkpoint_format: Gemm = None
    dynamic: Unset = None

    @property
    def quant_type(self) -> QuantType:
        return "int4"

    @property
    def codes_name(self) -> str:
        return "qweight"

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        groups = group_count(layer, self.group_size)
        codes, zeros = _read(layer, "qweight", layer.inputs), _read(layer, "qzeros", groups)
        scales = layer.read("scales", (groups, layer.outputs)).T
        return integer_weight(layer, self.bits, codes, scales, zeros, read_owners(layer, self.group_size))


def _read(layer: StoredLayer, part: str, columns: int) -> Tensor:
    """[outputs, columns]. A word holds four even outputs, then the four odd ones."""
    packed = layer.read(part, (columns, words(layer.outputs, 4)), dtype=torch.int32)
    return unpack(packed, 4).view(columns, -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, columns)[: layer.outputs]
