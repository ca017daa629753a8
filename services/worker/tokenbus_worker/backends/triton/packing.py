"""The triton backend's layout of quantized matrices."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.interface import Matrix, QuantParams
from tokenbus_worker.weights.quantization.weight import GROUP_SIZES, QuantizedWeight

QUANTIZED_BLOCK_K = max(GROUP_SIZES)  # so that a tile holds whole groups of any size


def pack_quantized(weights: Sequence[QuantizedWeight], bias: Tensor | None, device: torch.device) -> Matrix:
    """The codes become [matrix, output, column], with the columns padded to a multiple of QUANTIZED_BLOCK_K."""
    first = weights[0]
    num_padding_columns = -first.qweight.shape[1] % QUANTIZED_BLOCK_K
    num_columns = first.qweight.shape[1] + num_padding_columns
    group_padding = (0, num_padding_columns // first.group_size)

    def stack(tensors: Iterable[Tensor]) -> Tensor:
        return torch.stack([tensor.to(device) for tensor in tensors]).contiguous()

    input_perm = None
    if any(weight.input_perm is not None for weight in weights):
        input_perm = stack(_padded_input_perm(weight, num_columns) for weight in weights)
    zeros = [F.pad(weight.zeros, group_padding) for weight in weights if weight.zeros is not None]
    quant = QuantParams(
        quant_type=first.quant_type,
        group_size=first.group_size,
        num_columns=num_columns,
        input_perm=input_perm,
        scales=stack(F.pad(weight.scales, group_padding) for weight in weights),
        zeros=stack(zeros) if zeros else None,
    )
    codes = stack(_packed_codes(weight, num_padding_columns) for weight in weights)
    out_features, in_features = first.shape
    return Matrix(codes, bias, out_features, in_features, quant)


def _packed_codes(weight: QuantizedWeight, num_padding_columns: int) -> Tensor:
    """A byte of int4 has the even column in its low half."""
    codes = F.pad(weight.qweight, (0, num_padding_columns))
    if weight.quant_type == "int4":
        return codes[:, ::2] | codes[:, 1::2] << 4
    return codes


def _padded_input_perm(weight: QuantizedWeight, num_columns: int) -> Tensor:
    """For every column, the input that it multiplies, or -1 for padding."""
    input_perm = weight.input_perm
    if input_perm is None:
        input_perm = torch.arange(weight.in_features, dtype=torch.int32)
    return F.pad(input_perm, (0, num_columns - len(input_perm)), value=-1)
