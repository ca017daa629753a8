"""The one form that every quantized matrix takes, whatever its source, and in which the backends get it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

QuantType = Literal["int4", "int8", "fp8"]
GROUP_SIZES = (128, 64, 32, 16)


@dataclass(frozen=True)
class QuantizedWeight:
    """Columns come in groups of one of GROUP_SIZES, and a weight is scale * (code - zero)."""

    type: QuantType
    codes: Tensor  # [outputs, columns], a uint8 each: an unsigned integer, or the bits of an e4m3 number
    scales: Tensor  # [outputs, groups], in fp16 for integers and fp32 for fp8
    zeros: Tensor | None  # likewise; fp8 has none
    in_features: int
    # [columns] in int32: the input that each column multiplies, or -1 for padding. None: in order, padded at the end.
    input_perm: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.in_features

    @property
    def group_size(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def dequantize(self) -> Tensor:
        """[outputs, inputs] in fp32."""
        codes = self.codes.view(torch.float8_e4m3fn) if self.type == "fp8" else self.codes
        groups = codes.float().unflatten(1, (-1, self.group_size))
        if self.zeros is not None:
            groups = groups - self.zeros[..., None]
        columns: Tensor = (groups * self.scales[..., None]).flatten(1)
        if self.input_perm is None:
            return columns[:, : self.in_features]
        return columns[:, self.input_columns()]

    def input_columns(self) -> Tensor:
        """[inputs]: the column that multiplies each."""
        if self.input_perm is None:
            return torch.arange(self.in_features, device=self.codes.device)
        return self.input_perm.argsort()[-self.in_features :]


Weight = Tensor | QuantizedWeight  # [outputs, inputs]
