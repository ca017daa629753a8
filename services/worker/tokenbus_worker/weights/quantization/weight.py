"""The layout in which the backends get every quantized weight, whatever format it was stored in."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

QuantType = Literal["int4", "int8", "fp8"]
GROUP_SIZES = (128, 64, 32, 16)  # The kernels support these group sizes and no others.


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose weights are `scale * (code - zero)`, with a scale and a zero for every group of a row.

    A group is `group_size` adjacent columns. Columns are the input features, padded to whole groups and perhaps
    reordered, as GPTQ's act-order needs.
    """

    quant_type: QuantType
    # Unpacked: [out_features, num_columns] in uint8. An entry is a code: an unsigned integer, or e4m3 bits for fp8.
    qweight: Tensor
    scales: Tensor  # [out_features, num_groups], in fp16 for integers and in fp32 for fp8
    zeros: Tensor | None  # [out_features, num_groups] in fp16, or None for fp8
    in_features: int
    # [num_columns] in int32: the input feature that a column multiplies, or -1 for padding.
    # None means that the columns are in order, with any padding at the end.
    input_perm: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.qweight), self.in_features

    @property
    def group_size(self) -> int:
        return self.qweight.shape[1] // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        """The weights as [out_features, in_features] in fp32."""
        qweight = self.qweight.view(torch.float8_e4m3fn) if self.quant_type == "fp8" else self.qweight
        groups = qweight.float().unflatten(1, (-1, self.group_size))
        if self.zeros is not None:
            groups = groups - self.zeros[..., None]
        padded: Tensor = (groups * self.scales[..., None]).flatten(1)
        if self.input_perm is None:
            return padded[:, : self.in_features]
        return padded[:, self.input_columns()]

    def input_columns(self) -> Tensor:
        """The inverse of `input_perm`, as [in_features]: the column that multiplies an input feature."""
        if self.input_perm is None:
            return torch.arange(self.in_features, device=self.qweight.device)
        return self.input_perm.argsort()[-self.in_features :]  # The padding columns sort first.


Weight = Tensor | QuantizedWeight  # [out_features, in_features]
