"""The triton backend's layout of quantized matrices."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.interface import Matrix, QuantParams
from tokenbus_worker.weights.quantization.weight import CODE_BITS, GROUP_SIZES, QuantizedWeight

QUANTIZED_BLOCK_K = max(GROUP_SIZES)  # so that a tile holds whole groups of any size
PLANE_BITS = (8, 4, 2, 1)


def pack_quantized(
    weights: Sequence[QuantizedWeight], bias: Tensor | None, device: torch.device, has_fp8: bool
) -> Matrix:
    """Every tensor becomes [matrix, output, ...], with the columns padded to a multiple of QUANTIZED_BLOCK_K.

    Codes are bytes. If the GPU `has_fp8`, those of FP8 keep their type, which it converts and multiplies by itself.
    """
    first = weights[0]
    num_padding_columns = -first.qweight.shape[1] % QUANTIZED_BLOCK_K
    num_columns = first.qweight.shape[1] + num_padding_columns
    num_padding_groups = num_padding_columns // first.group_size

    def stack(tensors: Iterable[Tensor]) -> Tensor:
        return torch.stack([tensor.to(device) for tensor in tensors]).contiguous()

    def parameter(name: str, padding: int) -> Tensor | None:
        if name not in first.row_tensors():
            return None
        return stack(F.pad(_readable(weight.row_tensors()[name]), (0, padding)) for weight in weights)

    input_perm = None
    if any(weight.input_perm is not None for weight in weights):
        input_perm = stack(_padded_input_perm(weight, num_columns) for weight in weights)
    group_size = first.group_size
    scales = parameter("scales", num_padding_groups)
    if first.has_channel_scales:
        group_size = num_columns
        scales = stack(weight.scales[:, :1] for weight in weights)
    quant = QuantParams(
        quant_type=first.quant_type,
        group_size=group_size,
        num_columns=num_columns,
        input_perm=input_perm,
        scales=scales,
        zeros=parameter("zeros", num_padding_groups),
        mins=parameter("mins", num_padding_groups),
        super_scales=parameter("super_scales", 0),  # The padding stays within the last super-block.
        super_mins=parameter("super_mins", 0),
    )
    codes = stack(_packed_codes(weight, num_padding_columns, device) for weight in weights)
    if has_fp8 and first.quant_type == "fp8":
        codes = codes.view(torch.float8_e4m3fn)
    out_features, in_features = first.shape
    return Matrix(codes, bias, out_features, in_features, quant)


def has_channel_scales(matrix: Matrix) -> bool:
    """Whether the matrix is in FP8 with one scale for each output."""
    quant = matrix.quant
    return quant is not None and quant.quant_type == "fp8" and quant.group_size == quant.num_columns


def _readable(values: Tensor) -> Tensor:
    """Triton has no e8m0, so the kernels take uint8 for it."""
    return values.view(torch.uint8) if values.dtype == torch.float8_e8m0fnu else values


def _packed_codes(weight: QuantizedWeight, num_padding_columns: int, device: torch.device) -> Tensor:
    """A tile's codes are cut into planes, from the lowest bits on: 5 bits into a plane of 4 and one of 1.

    A tile's planes follow each other. Within a plane, a byte has its first column in its lowest bits.
    """
    tiles = F.pad(weight.qweight.to(device), (0, num_padding_columns)).unflatten(1, (-1, QUANTIZED_BLOCK_K))
    planes = []
    first_bit = 0
    for bits in PLANE_BITS:
        if not CODE_BITS[weight.quant_type] & bits:
            continue
        plane = tiles >> first_bit & (1 << bits) - 1
        first_bit += bits
        while bits < 8:
            plane = plane[..., ::2] | plane[..., 1::2] << bits
            bits *= 2
        planes.append(plane)
    return torch.cat(planes, dim=2).flatten(1)


def _padded_input_perm(weight: QuantizedWeight, num_columns: int) -> Tensor:
    """For every column, the input that it multiplies, or -1 for padding."""
    input_perm = weight.input_perm
    if input_perm is None:
        input_perm = torch.arange(weight.in_features, dtype=torch.int32)
    return F.pad(input_perm, (0, num_columns - len(input_perm)), value=-1)
