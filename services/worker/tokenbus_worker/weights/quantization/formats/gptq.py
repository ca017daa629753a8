"""AutoGPTQ's and GPTQModel's format: `qweight` is packed along the input features, and `qzeros` along the outputs."""

from typing import Any, Literal, Self

import torch
from pydantic import field_validator, model_validator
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
from tokenbus_worker.weights.quantization.formats.scales import (
    build_integer_weight,
    count_groups,
    read_g_idx,
    sequential_g_idx,
)
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

PACKED_ONES = {4: 0x11111111, 8: 0x01010101}  # An int32 word in which every value is 1, by the bits of a value.
EXCLUSION_PREFIX = "-:"  # A pattern in `dynamic` that begins like this leaves its layers unquantized.


class GptqFormat(QuantFormat):
    """The setting `sym` is not read, because a symmetric checkpoint stores its zeros too."""

    bits: Literal[4, 8]
    group_size: GroupSize = 128
    desc_act: bool = False
    format: Literal["gptq", "gptq_v2"] | None = None
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, Any] | None = None
    is_marlin_format: Unsupported = None
    adapter: Unsupported = None
    rotation: Unsupported = None

    @field_validator("dynamic")
    @classmethod
    def _check_no_layer_overrides(cls, rules: dict[str, Any] | None) -> dict[str, Any] | None:
        for pattern, overrides in (rules or {}).items():
            if overrides and not pattern.startswith(EXCLUSION_PREFIX):
                raise ValueError("layers may be left out, but not given settings of their own")
        return rules

    @model_validator(mode="after")
    def _check_formats_agree(self) -> Self:
        if self.format and self.checkpoint_format and self.format != self.checkpoint_format:
            raise ValueError("format and checkpoint_format disagree")
        return self

    @property
    def quant_type(self) -> QuantType:
        return "int4" if self.bits == 4 else "int8"

    @property
    def qweight_suffix(self) -> str:
        return "qweight"

    @property
    def has_g_idx(self) -> bool:
        return self.desc_act

    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        return ScaleBlock.per_group(layer, self.group_size)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        num_groups = count_groups(layer, self.group_size)
        qweight = self._read_qweight(layer)
        zeros = self._read_zeros(layer, num_groups)
        scales = layer.read("scales", (num_groups, layer.out_features)).T
        if self.desc_act or layer.has("g_idx"):
            g_idx = read_g_idx(layer, "g_idx", self.group_size)
        else:
            g_idx = sequential_g_idx(layer, self.group_size)
        return build_integer_weight(layer, self.quant_type, qweight=qweight, scales=scales, zeros=zeros, g_idx=g_idx)

    def _read_qweight(self, layer: StoredLayer) -> Tensor:
        """Unpack to [out_features, in_features]."""
        packed = layer.read("qweight", (num_words(layer.in_features, self.bits), layer.out_features), dtype=torch.int32)
        return unpack(packed.T, self.bits)[:, : layer.in_features]

    def _read_zeros(self, layer: StoredLayer, num_groups: int) -> Tensor:
        """Unpack to [out_features, num_groups]."""
        packed = layer.read("qzeros", (num_groups, num_words(layer.out_features, self.bits)), dtype=torch.int32)
        is_v2 = "gptq_v2" in (self.format, self.checkpoint_format)
        if not is_v2:
            # Version 1 stores every zero minus 1. GPTQModel subtracts from whole words, so a zero of 0 borrows from
            # the next value. Adding to whole words undoes the borrow as well.
            packed = packed + PACKED_ONES[self.bits]
        return unpack(packed, self.bits)[:, : layer.out_features].T
