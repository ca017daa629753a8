"""Packing weights into the layouts of kernels/linear/."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.cpu.arguments import NULL, Struct, address
from tokenbus_worker.backends.cpu.memory import WeightArena, round_up
from tokenbus_worker.backends.interface import Matrix, QuantParams
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight

QUANTIZED_TYPES = {"int4": "INT4", "int8": "INT8", "fp8": "FP8"}  # members of the kernels' WeightType
CODE_BITS = {"int4": 4, "int8": 8, "fp8": 8}
GROUP_HEADER_BYTES = 4  # for each group and output: an fp16 scale and zero, or an fp32 scale


@dataclass(frozen=True)
class StackShape:
    num_matrices: int
    padded_out_features: int
    in_features: int


@dataclass(frozen=True)
class Storage:
    """The memory of a packed stack, in one format."""

    weight_type: str  # a member of the kernels' WeightType
    weight: Tensor
    quant: QuantParams | None = None


@dataclass(frozen=True, kw_only=True)
class CpuMatrix(Matrix):
    padded_out_features: int  # the width of the rows that the kernels write
    storage: Storage
    args: Struct  # the kernels' MatrixArgs, which points into `storage` and `bias`


class WeightPacker:
    def __init__(self, kernels: ModuleType, engine: Any) -> None:
        self._kernels = kernels
        self._engine = engine
        self._arena = WeightArena()

    def pack(self, weights: Sequence[Weight], bias: Tensor | None) -> CpuMatrix:
        """Packs weights of one shape and type as a stack, whose matrices share the bias."""
        out_features, in_features = weights[0].shape
        padded_out_features = round_up(out_features, self._kernels.BLOCK_N)
        shape = StackShape(num_matrices=len(weights), padded_out_features=padded_out_features, in_features=in_features)
        if bias is not None:
            bias = F.pad(bias.float(), (0, padded_out_features - out_features))
        storage = self._allocate(weights, shape)
        args = self._matrix_args(shape, storage, bias)
        for matrix_index, weight in enumerate(weights):
            self._pack_matrix(weight, args, matrix_index)
        return CpuMatrix(
            weight=storage.weight,
            bias=bias,
            out_features=out_features,
            in_features=in_features,
            quant=storage.quant,
            padded_out_features=padded_out_features,
            storage=storage,
            args=args,
        )

    def _allocate(self, weights: Sequence[Weight], shape: StackShape) -> Storage:
        first = weights[0]
        if isinstance(first, QuantizedWeight):
            return self._allocate_quantized([w for w in weights if isinstance(w, QuantizedWeight)], shape)
        if first.dtype == torch.float32:
            return Storage("FP32", self._allocate_rows(shape, shape.in_features, torch.float32))
        row_bytes = self._kernels.int12_row_bytes(shape.in_features)
        return Storage("INT12", self._allocate_rows(shape, row_bytes, torch.uint8))

    def _allocate_quantized(self, weights: Sequence[QuantizedWeight], shape: StackShape) -> Storage:
        first = weights[0]
        num_columns = first.qweight.shape[1]
        num_groups = first.scales.shape[1]
        row_bytes = num_columns * CODE_BITS[first.quant_type] // 8 + num_groups * GROUP_HEADER_BYTES
        quant = QuantParams(first.quant_type, first.group_size, num_columns, _stack_input_perms(weights))
        return Storage(QUANTIZED_TYPES[first.quant_type], self._allocate_rows(shape, row_bytes, torch.uint8), quant)

    def _allocate_rows(self, shape: StackShape, row_size: int, dtype: torch.dtype) -> Tensor:
        """`row_size` elements for each output. The kernels order them in their own way."""
        return self._arena.allocate((shape.num_matrices, shape.padded_out_features, row_size), dtype)

    def _matrix_args(self, shape: StackShape, storage: Storage, bias: Tensor | None) -> Struct:
        quant = storage.quant
        return self._kernels.MatrixArgs(
            type=self._kernels.WeightType[storage.weight_type],
            weight=storage.weight.data_ptr(),
            bias=address(bias),
            out_features=shape.padded_out_features,
            in_features=shape.in_features,
            num_columns=quant.num_columns if quant else 0,
            group_size=quant.group_size if quant else 0,
            input_perm=address(quant.input_perm) if quant else NULL,
        )

    def _pack_matrix(self, weight: Weight, stack_args: Struct, matrix_index: int) -> None:
        # These locals keep the contiguous copies alive while the kernel reads them.
        scales = None
        zeros = None
        if isinstance(weight, QuantizedWeight):
            data = weight.qweight.contiguous()
            scales = weight.scales.contiguous()
            if weight.zeros is not None:
                zeros = weight.zeros.contiguous()
        else:
            data = weight.contiguous()
        source = self._kernels.UnpackedWeight(
            data=data.data_ptr(),
            scales=address(scales),
            zeros=address(zeros),
            out_features=len(data),
            is_bf16=data.dtype == torch.bfloat16,
        )
        self._engine.pack_weight(source=source, stack=stack_args, matrix_index=matrix_index)


def _stack_input_perms(weights: Sequence[QuantizedWeight]) -> Tensor | None:
    """[matrix, column], or None if every matrix has its columns in the order of the inputs."""
    if all(weight.input_perm is None for weight in weights):
        return None
    identity = torch.arange(weights[0].qweight.shape[1], dtype=torch.int32)
    identity[weights[0].in_features :] = -1  # padding
    return torch.stack([identity if weight.input_perm is None else weight.input_perm for weight in weights])
