"""How the triton backend lays out coded matrices."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.interface import Matrix, QuantParams
from tokenbus_worker.weights.quantization.weight import GROUP_SIZES, QuantizedWeight

DEPTH = max(GROUP_SIZES)  # columns in one turn of a kernel's loop


def lay_out(weights: Sequence[QuantizedWeight], bias: Tensor | None, place: torch.device) -> Matrix:
    """As [matrix, output, column], padded to whole turns. A byte of int4 has the even column in its low half."""
    first = weights[0]
    padding = -first.codes.shape[1] % DEPTH
    columns = first.codes.shape[1] + padding

    def codes_of(weight: QuantizedWeight) -> Tensor:
        codes = F.pad(weight.codes, (0, padding))
        return codes[:, ::2] | codes[:, 1::2] << 4 if weight.type == "int4" else codes

    def sources_of(weight: QuantizedWeight) -> Tensor:
        sources = (
            torch.arange(weight.in_features, dtype=torch.int32) if weight.input_perm is None else weight.input_perm
        )
        return F.pad(sources, (0, columns - len(sources)), value=-1)

    def together(tensors: Iterable[Tensor]) -> Tensor:
        return torch.stack([each.to(place) for each in tensors]).contiguous()

    groups = (0, padding // first.group_size)
    sources = together(map(sources_of, weights)) if any(each.input_perm is not None for each in weights) else None
    scales = together(F.pad(each.scales, groups) for each in weights)
    zeros = [F.pad(each.zeros, groups) for each in weights if each.zeros is not None]
    coding = QuantParams(first.type, first.group_size, columns, sources, scales, together(zeros) if zeros else None)
    return Matrix(together(map(codes_of, weights)), bias, *first.shape, coding)
