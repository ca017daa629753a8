"""Which of the kernels' formats holds a weight, and how they are to read its codes."""

from dataclasses import dataclass
from types import ModuleType
from typing import Self

import torch
from torch import Tensor

from tokenbus_worker.backends.cpu.arguments import Struct, address
from tokenbus_worker.weights.quantization.weight import CODE_BITS, CODEBOOKS, QuantizedWeight, QuantType, Weight

SCALE_TYPES = {torch.float16: "FP16", torch.float32: "FP32", torch.float8_e8m0fnu: "E8M0", torch.int8: "INT8"}
MAX_NARROW_VALUE = 31  # of a NARROW_CODEBOOK


@dataclass(frozen=True)
class _Codebook:
    """A codebook's entries as the unsigned bytes that the kernels multiply: an entry is `(value - zero) * unit`."""

    values: Tensor
    zero: int
    unit: float

    @classmethod
    def of(cls, quant_type: QuantType, unit: float) -> Self:
        multiples = [round(entry / unit) for entry in CODEBOOKS[quant_type]]
        zero = -min(multiples)
        return cls(torch.tensor([multiple + zero for multiple in multiples], dtype=torch.uint8), zero, unit)

    @property
    def code_type(self) -> str:
        return "NARROW_CODEBOOK" if self.values.max() <= MAX_NARROW_VALUE else "WIDE_CODEBOOK"


_CODEBOOKS: dict[QuantType | None, _Codebook] = {
    "fp4": _Codebook.of("fp4", unit=0.5),
    "iq4_nl": _Codebook.of("iq4_nl", unit=1),
}


@dataclass(frozen=True)
class MatrixFormat:
    """All that decides the layout of a packed matrix. The upper-case strings are members of the kernels' enums."""

    weight_type: str
    out_features: int
    in_features: int
    # The rest is read only for quantized weights.
    quant_type: QuantType | None = None
    num_columns: int = 0
    group_size: int = 0
    scale_type: str = "FP32"
    offset_type: str = "NONE"

    @classmethod
    def of(cls, weight: Weight) -> Self:
        out_features, in_features = weight.shape
        if not isinstance(weight, QuantizedWeight):
            return cls("FP32" if weight.dtype == torch.float32 else "INT12", out_features, in_features)
        offset_type = "NONE"
        if weight.zeros is not None:
            assert weight.zeros.dtype == torch.float16
            offset_type = "ZERO"
        elif weight.mins is not None:
            assert weight.mins.dtype == weight.scales.dtype
            offset_type = "MIN"
        return cls(
            weight_type="FP8" if weight.quant_type == "fp8" else "QUANTIZED",
            out_features=out_features,
            in_features=in_features,
            quant_type=weight.quant_type,
            num_columns=weight.qweight.shape[1],
            group_size=weight.group_size,
            scale_type=SCALE_TYPES[weight.scales.dtype],
            offset_type=offset_type,
        )

    def quantized_format(self, kernels: ModuleType, has_precise_inputs: bool) -> Struct:
        """The kernels' QuantizedFormat."""
        codebook = _CODEBOOKS.get(self.quant_type)
        code_bits = CODE_BITS[self.quant_type] if self.quant_type else 8
        middle_code = 1 << (code_bits - 1)
        return kernels.QuantizedFormat(
            code_type=kernels.CodeType[codebook.code_type if codebook else f"INT{code_bits}"],
            scale_type=kernels.ScaleType[self.scale_type],
            offset_type=kernels.OffsetType[self.offset_type],
            group_size=self.group_size,
            codebook=address(codebook.values if codebook else None),
            value_zero=codebook.zero if codebook else middle_code,
            value_unit=codebook.unit if codebook else 1,
            has_precise_inputs=has_precise_inputs,
        )
