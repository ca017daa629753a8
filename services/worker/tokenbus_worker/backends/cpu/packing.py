"""Packing weights into the layouts of kernels/linear/."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.arithmetic import round_up
from tokenbus_worker.backends.cpu.arguments import Struct, address
from tokenbus_worker.backends.cpu.formats import MatrixFormat
from tokenbus_worker.backends.cpu.memory import WeightArena
from tokenbus_worker.backends.interface import Matrix, QuantParams
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight


@dataclass(frozen=True, kw_only=True)
class CpuMatrix(Matrix):
    """`weight` is the packed memory, as bytes."""

    format: MatrixFormat
    padded_out_features: int  # the width of the rows that the kernels write
    args: Struct  # the kernels' MatrixArgs, which points into `weight`, `bias` and `quant`


class WeightPacker:
    """With `has_precise_inputs`, quantized weights of few bits meet inputs of 16 bits, and not of 8."""

    def __init__(self, kernels: ModuleType, engine: Any, has_precise_inputs: bool) -> None:
        self._kernels = kernels
        self._engine = engine
        self._has_precise_inputs = has_precise_inputs
        self._arena = WeightArena()

    def pack(self, weights: Sequence[Weight], bias: Tensor | None) -> CpuMatrix:
        """Packs weights of one shape and type as a stack, whose matrices share the bias."""
        matrix_format = MatrixFormat.of(weights[0])
        input_perm = _stack_input_perms([weight for weight in weights if isinstance(weight, QuantizedWeight)])
        matrix = self._allocate(matrix_format, len(weights), bias, input_perm)
        for matrix_index, weight in enumerate(weights):
            self.write(matrix, matrix_index, weight)
        return matrix

    def serialize(self, matrix: Matrix) -> tuple[dict[str, Any], list[Tensor]]:
        assert isinstance(matrix, CpuMatrix)
        description = {
            "format": asdict(matrix.format),
            "num_matrices": len(matrix.weight),
            "has_bias": matrix.bias is not None,
            "has_input_perm": matrix.input_perm is not None,
        }
        return description, _stored_tensors(matrix)

    def restore(self, description: dict[str, Any], fill: Callable[[Tensor], None]) -> CpuMatrix:
        matrix_format = MatrixFormat(**description["format"])
        num_matrices = description["num_matrices"]
        bias = torch.empty(matrix_format.out_features) if description["has_bias"] else None
        input_perm = None
        if description["has_input_perm"]:
            input_perm = torch.empty(num_matrices, matrix_format.num_columns, dtype=torch.int32)
        matrix = self._allocate(matrix_format, num_matrices, bias, input_perm)
        for tensor in _stored_tensors(matrix):
            fill(tensor)
        return matrix

    def _allocate(
        self, matrix_format: MatrixFormat, num_matrices: int, bias: Tensor | None, input_perm: Tensor | None
    ) -> CpuMatrix:
        """A stack whose packed memory is zeroed."""
        padded_out_features = round_up(matrix_format.out_features, self._kernels.BLOCK_N)
        if bias is not None:
            bias = F.pad(bias.float(), (0, padded_out_features - matrix_format.out_features))
        quant = None
        if matrix_format.quant_type:
            quant = QuantParams(
                matrix_format.quant_type, matrix_format.group_size, matrix_format.num_columns, input_perm
            )

        def matrix_args(data: Tensor | None) -> Struct:
            return self._kernels.MatrixArgs(
                type=self._kernels.WeightType[matrix_format.weight_type],
                weight=address(data),
                bias=address(bias),
                out_features=padded_out_features,
                in_features=matrix_format.in_features,
                num_columns=matrix_format.num_columns,
                input_perm=address(input_perm),
                format=matrix_format.quantized_format(self._kernels, self._has_precise_inputs),
            )

        row_bytes = self._kernels.row_bytes(matrix_args(None))
        data = self._arena.allocate((num_matrices, padded_out_features, row_bytes), torch.uint8)
        return CpuMatrix(
            weight=data,
            bias=bias,
            out_features=matrix_format.out_features,
            in_features=matrix_format.in_features,
            quant=quant,
            format=matrix_format,
            padded_out_features=padded_out_features,
            args=matrix_args(data),
        )

    def write(self, stack: CpuMatrix, matrix_index: int, weight: Weight) -> None:
        assert MatrixFormat.of(weight) == stack.format
        assert matrix_index < len(stack.weight)
        tensors = _source_tensors(weight)  # This keeps the contiguous copies alive while the kernel reads them.
        source = self._kernels.UnpackedWeight(
            **{name: address(tensor) for name, tensor in tensors.items()},
            out_features=weight.shape[0],
            is_bf16=isinstance(weight, Tensor) and weight.dtype == torch.bfloat16,
        )
        self._engine.pack_weight(source=source, stack=stack.args, matrix_index=matrix_index)


def _source_tensors(weight: Weight) -> dict[str, Tensor | None]:
    """By their names in the kernels' UnpackedWeight."""
    tensors: dict[str, Tensor | None] = dict.fromkeys(("data", "scales", "offsets", "super_scales", "super_mins"))
    if isinstance(weight, QuantizedWeight):
        tensors["data"] = weight.qweight
        tensors["scales"] = weight.scales
        tensors["offsets"] = weight.mins if weight.zeros is None else weight.zeros
        tensors["super_scales"] = weight.super_scales
        tensors["super_mins"] = weight.super_mins
    else:
        tensors["data"] = weight
    return {name: None if tensor is None else tensor.contiguous() for name, tensor in tensors.items()}


def _stored_tensors(matrix: CpuMatrix) -> list[Tensor]:
    return [tensor for tensor in (matrix.weight, matrix.bias, matrix.input_perm) if tensor is not None]


def _stack_input_perms(weights: Sequence[QuantizedWeight]) -> Tensor | None:
    """[matrix, column], or None if every matrix has its columns in the order of the inputs."""
    if all(weight.input_perm is None for weight in weights):
        return None
    identity = torch.arange(weights[0].qweight.shape[1], dtype=torch.int32)
    identity[weights[0].in_features :] = -1  # padding
    return torch.stack([identity if weight.input_perm is None else weight.input_perm for weight in weights])
