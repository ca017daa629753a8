"""llm-compressor's formats: FP8, NVFP4, and signed integers, as bytes or packed along the input features.

Only the schemes for weights are read, because a backend that quantizes activations finds its own scales.
"""

from typing import Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator
from torch import Tensor

from tokenbus_worker.weights.quantization.formats.fp4 import NVFP4_GROUP_SIZE, read_nvfp4
from tokenbus_worker.weights.quantization.formats.fp8 import read_fp8
from tokenbus_worker.weights.quantization.formats.interface import (
    PER_CHANNEL,
    GroupSize,
    LayerShape,
    QuantFormat,
    ScaleBlock,
    StoredLayer,
    Unsupported,
)
from tokenbus_worker.weights.quantization.formats.packing import num_words, unpack
from tokenbus_worker.weights.quantization.formats.scales import (
    build_integer_weight,
    read_block_scales,
    read_g_idx,
    sequential_g_idx,
)
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

CompressionFormat = Literal[
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized"
]
SIGN_BIT = 128  # Flipping it adds 128 to a signed byte.
# By format, the types of weights that it can hold.
QUANT_TYPES: dict[CompressionFormat, tuple[QuantType, ...]] = {
    "float-quantized": ("fp8",),
    "int-quantized": ("int8",),
    "naive-quantized": ("fp8", "int8"),
    "pack-quantized": ("int4", "int8"),
    "nvfp4-pack-quantized": ("fp4",),
}


class Scheme(BaseModel):
    """How the weights of a config group are quantized."""

    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"]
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
        if self.type == "float" and (not self.symmetric or self.has_g_idx):
            raise ValueError("floats need symmetric true, and no actorder by group")
        has_nvfp4_groups = self.strategy == "tensor_group" and self.group_size == NVFP4_GROUP_SIZE
        if (self.quant_type == "fp4") != has_nvfp4_groups:
            raise ValueError("floats with num_bits 4 go with the strategy 'tensor_group' and a group_size of 16")
        if self.strategy == "tensor_group" and not has_nvfp4_groups:
            raise ValueError("the strategy 'tensor_group' needs a group_size of 16")
        if not self.symmetric and self.strategy not in ("channel", "group"):
            raise ValueError("symmetric false needs the strategy 'channel' or 'group'")
        return self

    @property
    def quant_type(self) -> QuantType:
        if self.type == "float":
            return "fp4" if self.num_bits == 4 else "fp8"
        return "int4" if self.num_bits == 4 else "int8"

    @property
    def has_g_idx(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        if self.strategy == "block" and self.block_structure:
            return ScaleBlock(*self.block_structure)
        if self.strategy in ("group", "tensor_group") and self.group_size:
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
        for group in self.config_groups.values():
            group_format = group.format or self.format
            if group.weights != self.scheme or group_format != self.stored_format:
                raise ValueError("config_groups gives different layers different schemes")
        if self.quant_type not in QUANT_TYPES[self.stored_format]:
            raise ValueError(
                f"the format {self.stored_format!r} does not go with weights of the type {self.quant_type}"
            )
        return self

    @property
    def scheme(self) -> Scheme:
        """The scheme that all config groups share."""
        return next(iter(self.config_groups.values())).weights

    @property
    def quant_type(self) -> QuantType:
        return self.scheme.quant_type

    @property
    def stored_format(self) -> CompressionFormat:
        return next(iter(self.config_groups.values())).format or self.format

    @property
    def is_packed(self) -> bool:
        return self.stored_format.endswith("pack-quantized")

    @property
    def pack_factor(self) -> int:
        return super().pack_factor if self.is_packed else 1

    @property
    def qweight_suffix(self) -> str:
        return "weight_packed" if self.is_packed else "weight"

    @property
    def has_g_idx(self) -> bool:
        return self.scheme.has_g_idx

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        return self.scheme.scale_block(layer)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        if self.quant_type == "fp4":  # This format stores the inverse of the global scale.
            return read_nvfp4(layer, "weight_packed", 1 / layer.read("weight_global_scale", (), (1,)).float())
        block = self.scale_block(layer)
        if self.quant_type == "fp8":
            return read_fp8(layer, "weight_scale", block)

        qweight = self._read_qweight(layer)
        scales = read_block_scales(layer, "weight_scale", block)
        zeros = self._read_zeros(layer, scales)
        if self.has_g_idx:
            g_idx = read_g_idx(layer, "weight_g_idx", block.num_columns)
        else:
            g_idx = sequential_g_idx(layer, block.num_columns)
        return build_integer_weight(layer, self.quant_type, qweight=qweight, scales=scales, zeros=zeros, g_idx=g_idx)

    def _read_qweight(self, layer: StoredLayer) -> Tensor:
        """Unpack to [out_features, in_features]."""
        if not self.is_packed:
            signed = layer.read("weight", (layer.out_features, layer.in_features), dtype=torch.int8)
            return signed.view(torch.uint8) ^ SIGN_BIT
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
        if not self.is_packed:
            return layer.read("weight_zero_point", tuple(scales.shape), dtype=torch.int8).view(torch.uint8) ^ SIGN_BIT
        packed = layer.read("weight_zero_point", (num_words(layer.out_features, bits), num_groups), dtype=torch.int32)
        return unpack(packed.T, bits)[:, : layer.out_features].T
