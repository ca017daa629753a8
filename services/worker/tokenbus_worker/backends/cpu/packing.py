"""Weights in the layouts that the kernels read."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.cpu.arguments import CompactMatrix, address, as_matrix
from tokenbus_worker.backends.cpu.memory import Arena
from tokenbus_worker.backends.interface import Matrix, QuantParams
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight

HEAD_BYTES = 4  # for each group of codes and each output: its scale and its zero
MOST_PATCHES = 0.01  # of a compact matrix's weights. SmolLM2 needs 0.00006, and sparse ones are better left whole.


class Packer:
    def __init__(self, kernels: ModuleType, engine: Any) -> None:
        self._kernels, self._engine, self._compacts, self._arena = kernels, engine, kernels.compact_pays(), Arena()

    def pack(self, weights: Sequence[Weight], bias: Tensor | None) -> Matrix:
        first, (outputs, inputs) = weights[0], weights[0].shape
        padding = -outputs % self._kernels.PIECE_COLUMNS
        shape = torch.empty(len(weights), outputs + padding, 0)
        matrix = Matrix(shape, None if bias is None else F.pad(bias.float(), (0, padding)), outputs, inputs)
        if isinstance(first, QuantizedWeight):
            columns = first.codes.shape[1]
            matrix = replace(matrix, quant=QuantParams(first.type, first.group_size, columns, _stack_sources(weights)))
            width = columns // (2 if first.type == "int4" else 1) + HEAD_BYTES * first.scales.shape[1]
            matrix = self._with_memory(matrix, width, torch.uint8)
        elif self._compacts and first.dtype == torch.bfloat16 and (compact := self._surveyed(weights, matrix)):
            matrix = compact
        else:
            matrix = self._with_memory(matrix, inputs, first.dtype)
        self._for_each(self._engine.pack, weights, matrix)
        return matrix

    def _surveyed(self, weights: Sequence[Weight], plain: Matrix) -> Matrix | None:
        """A compact matrix that is ready to be filled, unless it would be no smaller or need too many patches."""
        depth, outputs = self._kernels.SLAB_DEPTH, plain.weight.shape[:2].numel()
        slabs = -(-plain.in_features // depth)
        if (width := slabs * depth * 3 // 2) >= 2 * plain.in_features:
            return None
        heads = torch.zeros(outputs // self._kernels.PANEL * slabs + 1, 2, dtype=torch.int32)
        matrix = CompactMatrix(**vars(plain), heads=heads, patches=torch.empty(0))
        self._for_each(self._engine.survey, weights, matrix)
        patches = int(heads[:, 0].sum())
        if patches > MOST_PATCHES * outputs * plain.in_features:
            return None
        heads[:, 0] = heads[:, 0].cumsum(0)
        matrix = replace(matrix, patches=torch.empty(patches, dtype=torch.int32))
        return self._with_memory(matrix, width, torch.uint8)

    def _with_memory(self, matrix: Matrix, width: int, dtype: torch.dtype) -> Matrix:
        shape = matrix.weight.shape[:2]
        return replace(matrix, weight=self._arena.take(shape.numel() * width, dtype).view(*shape, width))

    def _for_each(self, kernel: Any, weights: Sequence[Weight], matrix: Matrix) -> None:
        for choice, weight in enumerate(weights):
            parts = (
                (weight.codes, weight.scales, weight.zeros)
                if isinstance(weight, QuantizedWeight)
                else (weight, None, None)
            )
            held = [None if part is None else part.contiguous() for part in parts]
            kernel((*map(address, held), matrix.out_features), as_matrix(matrix), choice)


def _stack_sources(weights: Sequence[Weight]) -> Tensor | None:
    """[matrix, column], unless all of them are in order."""
    coded = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if all(weight.input_perm is None for weight in coded):
        return None
    in_order = torch.arange(coded[0].codes.shape[1], dtype=torch.int32)
    in_order[coded[0].in_features :] = -1
    return torch.stack([in_order if weight.input_perm is None else weight.input_perm for weight in coded])
