"""AutoAWQ's "gemm" format: 4-bit weights, packed along the output features in an interleaved order."""

from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor

from tokenbus_worker.weights.quantization.formats.interface import (
    GroupSize,
    LayerShape,
    QuantFormat,
    ScaleBlock,
    StoredLayer,
    Unsupported,
)
from tokenbus_worker.weights.quantization.formats.packing import num_words, unpack
from tokenbus_worker.weights.quantization.formats.scales import build_integer_weight, count_groups, sequential_g_idx
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType


def _lowercase(version: object) -> object:
    return str(version).lower() if version else version


GemmVersion = Annotated[Literal["gemm"] | None, BeforeValidator(_lowercase)]


class AwqFormat(QuantFormat):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: Literal[True] = True
    version: GemmVersion = None
    # GPTQModel and transformers store the version under these two names.
    format: GemmVersion = None
    checkpoint_format: GemmVersion = None
    dynamic: Unsupported = None

    @property
    def quant_type(self) -> QuantType:
        return "int4"

    @property
    def qweight_suffix(self) -> str:
        return "qweight"

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        return ScaleBlock.per_group(layer, self.group_size)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        num_groups = count_groups(layer, self.group_size)
        qweight = self._read_interleaved(layer, "qweight", layer.in_features)
        zeros = self._read_interleaved(layer, "qzeros", num_groups)
        scales = layer.read("scales", (num_groups, layer.out_features)).T
        g_idx = sequential_g_idx(layer, self.group_size)
        return build_integer_weight(layer, self.quant_type, qweight=qweight, scales=scales, zeros=zeros, g_idx=g_idx)

    def _read_interleaved(self, layer: StoredLayer, suffix: str, num_columns: int) -> Tensor:
        """Unpack to [out_features, num_columns]. A word holds the output features 0, 2, 4, 6, 1, 3, 5, 7."""
        packed = layer.read(suffix, (num_columns, num_words(layer.out_features, self.bits)), dtype=torch.int32)
        values = unpack(packed, self.bits).view(num_columns, -1, 2, 4)  # [column, word, even or odd, pair]
        values = values.permute(1, 3, 2, 0)  # [word, pair, even or odd, column]
        return values.reshape(-1, num_columns)[: layer.out_features]
