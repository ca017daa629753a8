"""llm-compressor's layouts: FP8, and signed integers packed along the inputs. Only the weights' schemes apply."""

from typing import Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator

from tokenbus_worker.weights.quantization.formats.fp8 import read_fp8
from tokenbus_worker.weights.quantization.formats.interface import GroupSize, QuantFormat, StoredLayer, Unset
from tokenbus_worker.weights.quantization.formats.packing import integer_weight, read_owners, read_scales, unpack, words
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

Layout = Literal["float-quantized", "naive-quantized", "pack-quantized"]


class Scheme(BaseModel):
    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None
    dynamic: Unset = None
    sub_block_structure: Unset = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.strategy == "group" and self.group_size in (None, -1):
            raise ValueError("the strategy 'group' needs a group_size")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("the strategy 'block' needs a block_structure")
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric or self.reordered):
            raise ValueError("floats need num_bits 8, symmetric true, and no actorder by group")
        if not self.symmetric and self.strategy not in ("channel", "group"):
            raise ValueError("symmetric false needs the strategy 'channel' or 'group'")
        return self

    @property
    def reordered(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def block(self, layer: StoredLayer) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "group" and self.group_size:
            return 1, self.group_size
        return 1 if self.strategy == "channel" else layer.outputs, layer.inputs


class ConfigGroup(BaseModel):
    weights: Scheme
    format: Layout | None = None


class Sparsity(BaseModel):
    format: Literal["dense"] = "dense"  # its zeros are stored like any other weight


class CompressedTensors(QuantFormat):
    format: Layout
    config_groups: dict[str, ConfigGroup] = Field(min_length=1)
    sparsity_config: Sparsity | None = None
    moe_sparsity_config: Unset = None
    transform_config: Unset = None

    @model_validator(mode="after")
    def _one_scheme(self) -> Self:
        for group in self.config_groups.values():
            if group.weights != self.scheme:
                raise ValueError("config_groups gives different layers different schemes")
            if ((layout := group.format or self.format) == "pack-quantized") != (self.scheme.type == "int"):
                raise ValueError(f"the format {layout!r} does not go with weights of the type {self.scheme.type!r}")
        return self

    @property
    def scheme(self) -> Scheme:
        return next(iter(self.config_groups.values())).weights

    @property
    def quant_type(self) -> QuantType:
        return "fp8" if self.scheme.type == "float" else "int4" if self.scheme.num_bits == 4 else "int8"

    @property
    def codes_name(self) -> str:
        return "weight" if self.scheme.type == "float" else "weight_packed"

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        bits, block = self.scheme.num_bits, self.scheme.block(layer)
        if self.scheme.type == "float":
            return read_fp8(layer, "weight_scale", block)
        packed = layer.read("weight_packed", (layer.outputs, words(layer.inputs, bits)), dtype=torch.int32)
        scales = read_scales(layer, "weight_scale", block)
        if self.scheme.symmetric:  # codes and zeros are both stored plus half their range
            zeros = torch.full_like(scales, 1 << (bits - 1))
        else:
            shape = (words(layer.outputs, bits), scales.shape[1])
            zeros = unpack(layer.read("weight_zero_point", shape, dtype=torch.int32).T, bits)[:, : layer.outputs].T
        owners = read_owners(layer, block[1], "weight_g_idx" if self.scheme.reordered else None)
        return integer_weight(layer, bits, unpack(packed, bits)[:, : layer.inputs], scales, zeros, owners)
