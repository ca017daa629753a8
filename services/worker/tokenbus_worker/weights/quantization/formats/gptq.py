"""AutoGPTQ's and GPTQModel's layout: codes packed along the inputs, and zeros along the outputs."""

from typing import Any, Literal, Self

import torch
from pydantic import field_validator, model_validator

from tokenbus_worker.weights.quantization.formats.interface import GroupSize, QuantFormat, StoredLayer, Unset
from tokenbus_worker.weights.quantization.formats.packing import group_count, integer_weight, read_owners, unpack, words
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType


class Gptq(QuantFormat):
    """`sym` changes nothing here, since the zeros are stored either way."""

    bits: Literal[4, 8]
    group_size: GroupSize = 128
    desc_act: bool = False
    format: Literal["gptq", "gptq_v2"] | None = None
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, Any] | None = None
    is_marlin_format: Unset = None
    adapter: Unset = None
    rotation: Unset = None

    @field_validator("dynamic")
    @classmethod
    def _only_exclusions(cls, rules: dict[str, Any] | None) -> dict[str, Any] | None:
        if any(changes and not pattern.startswith("-:") for pattern, changes in (rules or {}).items()):
            raise ValueError("layers may be left out, but not given settings of their own")
        return rules

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        if self.format and self.checkpoint_format and self.format != self.checkpoint_format:
            raise ValueError("format and checkpoint_format disagree")
        return self

    @property
    def quant_type(self) -> QuantType:
        return "int4" if self.bits == 4 else "int8"

    @property
    def codes_name(self) -> str:
        return "qweight"

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        bits, groups = self.bits, group_count(layer, self.group_size)
        packed = layer.read("qweight", (words(layer.inputs, bits), layer.outputs), dtype=torch.int32)
        packed_zeros = layer.read("qzeros", (groups, words(layer.outputs, bits)), dtype=torch.int32)
        if "gptq_v2" not in (self.format, self.checkpoint_format):
            # Each zero is stored less one. GPTQModel subtracts from whole words, so a zero of 0 borrows from the next.
            packed_zeros = packed_zeros + (0x11111111 if bits == 4 else 0x01010101)
        codes, zeros = unpack(packed.T, bits)[:, : layer.inputs], unpack(packed_zeros, bits)[:, : layer.outputs].T
        scales = layer.read("scales", (groups, layer.outputs)).T
        owners = read_owners(layer, self.group_size, "g_idx" if self.desc_act or layer.has("g_idx") else None)
        return integer_weight(layer, bits, codes, scales, zeros, owners)
