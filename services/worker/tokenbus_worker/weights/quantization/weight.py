"""The layout in which the backends get every quantized weight, whatever format it was stored in."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

QuantType = Literal["int2", "int3", "int4", "int5", "int6", "int8", "fp4", "iq4_nl", "fp8"]
CODE_BITS: dict[QuantType, int] = {
    "int2": 2,
    "int3": 3,
    "int4": 4,
    "int5": 5,
    "int6": 6,
    "int8": 8,
    "fp4": 4,
    "iq4_nl": 4,
    "fp8": 8,
}
# The values of the codes, for the types whose codes are indices.
CODEBOOKS: dict[QuantType, tuple[float, ...]] = {
    "fp4": (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6),  # e2m1
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
GROUP_SIZES = (128, 64, 32, 16)  # The kernels support these group sizes and no others.
SUPER_BLOCK_SIZE = 256


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose weights are `scale * (value - zero) - min`, with those parameters for every group of a row.

    A group is `group_size` adjacent columns. Columns are the input features, padded to whole groups and perhaps
    reordered, as GPTQ's act-order needs.

    Only the integer types have `zeros` or `mins`, and never both. With neither they are symmetric: the zero is the
    middle code, such as 8 for int4.
    """

    quant_type: QuantType
    # Unpacked: [out_features, num_columns] in uint8. An entry is a code: an unsigned integer, an index into the type's
    # codebook, or e4m3 bits for fp8.
    qweight: Tensor
    # [out_features, num_groups] in fp16, fp32 or e8m0, or in int8 under `super_scales`. fp8 has them in fp32.
    scales: Tensor
    zeros: Tensor | None  # [out_features, num_groups] in fp16
    in_features: int
    # [num_columns] in int32: the input feature that a column multiplies, or -1 for padding.
    # None means that the columns are in order, with any padding at the end.
    input_perm: Tensor | None = None
    mins: Tensor | None = None  # [out_features, num_groups], in the type of `scales`
    # As in GGUF's K-quants, scales and mins may be integer multiples of a factor for every SUPER_BLOCK_SIZE columns.
    # Both are [out_features, num_super_blocks] in fp16. The last super-block may be short.
    super_scales: Tensor | None = None
    super_mins: Tensor | None = None
    has_channel_scales: bool = False  # For fp8: whether all groups of a row have the same scale.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.qweight), self.in_features

    @property
    def group_size(self) -> int:
        return self.qweight.shape[1] // self.scales.shape[1]

    @property
    def is_symmetric_integer(self) -> bool:
        return self.quant_type.startswith("int") and self.zeros is None and self.mins is None

    def row_tensors(self) -> dict[str, Tensor]:
        """By field, the tensors that have a row for every output feature."""
        names = ("qweight", "scales", "zeros", "mins", "super_scales", "super_mins")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def with_tensors(self, tensors: dict[str, Any]) -> Self:
        """With other tensors in the place of those from `row_tensors`."""
        return replace(self, **tensors)

    def without_super_blocks(self) -> Self:
        """The same weights exactly, with their scales and mins in fp32."""
        if self.super_scales is None:
            return self

        def multiplied(multiples: Tensor, factors: Tensor) -> Tensor:
            group_factors = factors.float().repeat_interleave(SUPER_BLOCK_SIZE // self.group_size, dim=1)
            return multiples * group_factors[:, : multiples.shape[1]]

        mins = None if self.mins is None or self.super_mins is None else multiplied(self.mins, self.super_mins)
        scales = multiplied(self.scales, self.super_scales)
        return replace(self, scales=scales, mins=mins, super_scales=None, super_mins=None)

    def dequantize(self) -> Tensor:
        """The weights as [out_features, in_features] in fp32."""
        flat = self.without_super_blocks()
        groups = self._code_values().unflatten(1, (-1, self.group_size))
        if flat.zeros is not None:
            groups -= flat.zeros[..., None]
        groups *= flat.scales.float()[..., None]
        if flat.mins is not None:
            groups -= flat.mins[..., None]
        padded: Tensor = groups.flatten(1)
        if self.input_perm is None:
            return padded[:, : self.in_features]
        return padded[:, self.input_columns()]

    def input_columns(self) -> Tensor:
        """The inverse of `input_perm`, as [in_features] on the host: the column that multiplies an input feature."""
        if self.input_perm is None:
            return torch.arange(self.in_features)
        return self.input_perm.cpu().argsort()[-self.in_features :]  # The padding columns sort first.

    def _code_values(self) -> Tensor:
        if self.quant_type == "fp8":
            return self.qweight.view(torch.float8_e4m3fn).float()
        if self.quant_type in CODEBOOKS:
            codebook = torch.tensor(CODEBOOKS[self.quant_type], dtype=torch.float32, device=self.qweight.device)
            return codebook[self.qweight.int()]
        values = self.qweight.float()
        if self.is_symmetric_integer:
            values -= 1 << (CODE_BITS[self.quant_type] - 1)
        return values


Weight = Tensor | QuantizedWeight  # [out_features, in_features]
