"""llm-compressor's formats: FP8, and signed integers packed along the input features.

Only the schemes for weights are read, because tokenbus never quantizes activations.
"""

from typing import Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator
from torch import Tensor

from tokenbus_worker.weights.quantization.formats.fp8 import read_fp8
from tokenbus_worker.weights.quantization.formats.interface import (
    PER_CHANNEL,
    GroupSize,
    QuantFormat,
    StoredLayer,
    Unsupported,
)
from tokenbus_worker.weights.quantization.formats.packing import num_words, unpack
from tokenbus_worker.weights.quantization.formats.scales import (
    ScaleBlock,
    build_integer_weight,
    read_block_scales,
    read_g_idx,
    sequential_g_idx,
)
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

CompressionFormat = Literal["float-quantized", "naive-quantized", "pack-quantized"]


class Scheme(BaseModel):
    """How the weights of a config group are quantized."""

    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None
    dynamic: Unsupported = None
    sub_block_structure: Unsupported = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.strategy == "group" and self.group_size in (None, PER_CHANNEL):
            raise ValueError("the strategy 'group' needs a group_size")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("the strategy 'block' needs a block_structure")
        is_valid_for_fp8 = self.num_bits == 8 and self.symmetric and not self.has_g_idx
        if self.type == "float" and not is_valid_for_fp8:
            raise ValueError("floats need num_bits 8, symmetric true, and no actorder by group")
        if not self.symmetric and self.strategy not in ("channel", "group"):
            raise ValueError("symmetric false needs the strategy 'channel' or 'group'")
        return self

    @property
    def has_g_idx(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def scale_block(self, layer: StoredLayer) -> ScaleBlock:
        if self.strategy == "block" and self.block_structure:
            return ScaleBlock(*self.block_structure)
        if self.strategy == "group" and self.group_size:
            return ScaleBlock(num_rows=1, num_columns=self.group_size)
        if self.strategy == "channel":
            return ScaleBlock.per_channel(layer)
        return ScaleBlock.per_tensor(layer)


class ConfigGroup(BaseModel):
    weights: Scheme
    format: CompressionFormat | None = None


class Sparsity(BaseModel):
    format: Literal["dense"] = "dense"  # This format stores pruned weights like any others.


class CompressedTensorsFormat(QuantFormat):
    format: CompressionFormat
    config_groups: dict[str, ConfigGroup] = Field(min_length=1)
    sparsity_config: Sparsity | None = None
    moe_sparsity_config: Unsupported = None
    transform_config: Unsupported = None

    @model_validator(mode="after")
    def _check_single_scheme(self) -> Self:
        is_integer = self.scheme.type == "int"
        for group in self.config_groups.values():
            if group.weights != self.scheme:
                raise ValueError("config_groups gives different layers different schemes")
            group_format = group.format or self.format
            is_packed = group_format == "pack-quantized"
            if is_packed != is_integer:
                raise ValueError(
                    f"the format {group_format!r} does not go with weights of the type {self.scheme.type!r}"
                )
        return self

    @property
    def scheme(self) -> Scheme:
        """The scheme that all config groups share."""
        return next(iter(self.config_groups.values())).weights

    @property
    def quant_type(self) -> QuantType:
        if self.scheme.type == "float":
            return "fp8"
        return "int4" if self.scheme.num_bits == 4 else "int8"

    @property
    def qweight_suffix(self) -> str:
        return "weight" if self.scheme.type == "float" else "weight_packed"

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        block = self.scheme.scale_block(layer)
        if self.scheme.type == "float":
            return read_fp8(layer, "weight_scale", block)

        qweight = self._read_qweight(layer)
        scales = read_block_scales(layer, "weight_scale", block)
        zeros = self._read_zeros(layer, scales)
        if self.scheme.has_g_idx:
            g_idx = read_g_idx(layer, "weight_g_idx", block.num_columns)
        else:
            g_idx = sequential_g_idx(layer, block.num_columns)
        return build_integer_weight(layer, self.quant_type, qweight=qweight, scales=scales, zeros=zeros, g_idx=g_idx)

    def _read_qweight(self, layer: StoredLayer) -> Tensor:
        """Unpack to [out_features, in_features]."""
        bits = self.scheme.num_bits
        shape = (layer.out_features, num_words(layer.in_features, bits))
        packed = layer.read("weight_packed", shape, dtype=torch.int32)
        return unpack(packed, bits)[:, : layer.in_features]

    def _read_zeros(self, layer: StoredLayer, scales: Tensor) -> Tensor:
        """Unpack to [out_features, num_groups]. Signed weights and zeros are both stored plus half their range."""
        bits = self.scheme.num_bits
        if self.scheme.symmetric:
            return torch.full_like(scales, 2 ** (bits - 1))
        num_groups = scales.shape[1]
        packed = layer.read("weight_zero_point", (num_words(layer.out_features, bits), num_groups), dtype=torch.int32)
        return unpack(packed.T, bits)[:, : layer.out_features].T
