"""Checkpoints that keep all experts of a layer in one tensor, read as if every expert had tensors of its own.

The names are then "<module>.experts.<id>.<gate_proj, up_proj or down_proj>.<suffix>".
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tokenbus_worker.weights.safetensors_file import TensorInfo

# Such as "mlp.experts.gate_up_proj", "mlp.experts.down_proj_bias" and "block_sparse_moe.input_linear.weight".
STACK_NAME = re.compile(
    r"(?P<module>.+)\.experts\.(?P<layer>gate_up_proj|down_proj)(?:[._](?P<suffix>\w+))?"
    r"|(?P<granite_module>.+\.block_sparse_moe)\.(?P<granite_layer>input_linear|output_linear)\.(?P<granite_suffix>\w+)"
)
FUSED_LAYERS = ("gate_up_proj", "input_linear")
MAX_EXPERTS = 4096  # A tensor with more is no stack of experts.


@dataclass(frozen=True)
class ExpertTensor:
    """One expert's part of a stored tensor. It can stand in for a `TensorInfo`."""

    stack: TensorInfo
    select: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]

    @property
    def path(self) -> Path:
        return self.stack.path

    @property
    def dtype_name(self) -> str:
        return self.stack.dtype_name

    @property
    def num_bytes(self) -> int:
        return self.stack.num_bytes * math.prod(self.shape) // max(1, math.prod(self.stack.shape))

    def read(self) -> Tensor:
        return self.select(self.stack.read())


def split_stacks(tensors: dict[str, TensorInfo]) -> dict[str, ExpertTensor]:
    """By name, the experts' tensors within all the stacks among `tensors`."""
    return {name: expert for stack_name in tensors for name, expert in _split_stack(stack_name, tensors)}


def _split_stack(name: str, tensors: dict[str, TensorInfo]) -> Iterator[tuple[str, ExpertTensor]]:
    stack = tensors[name]
    match = STACK_NAME.fullmatch(name)
    if match is None or len(stack.shape) < 2 or stack.shape[0] > MAX_EXPERTS:
        return
    experts = f"{match['module'] or match['granite_module']}.experts"
    suffix = match["suffix"] or match["granite_suffix"] or "weight"
    # Only gpt-oss's experts have biases. Its gate and up features alternate, and its float matrices are transposed.
    is_gpt_oss = f"{experts}.gate_up_proj_bias" in tensors
    is_transposed = is_gpt_oss and suffix == "weight" and len(stack.shape) == 3

    rows_by_layer = {"down_proj": slice(None)}
    if (match["layer"] or match["granite_layer"]) in FUSED_LAYERS:
        half = stack.shape[1] // 2
        gate_rows = slice(0, None, 2) if is_gpt_oss else slice(half)
        up_rows = slice(1, None, 2) if is_gpt_oss else slice(half, None)
        rows_by_layer = {"gate_proj": gate_rows, "up_proj": up_rows}
    for layer, rows in rows_by_layer.items():
        select = partial(_select, rows=rows, is_transposed=is_transposed)
        shape = tuple(select(torch.empty(1, *stack.shape[1:], device="meta"), expert_id=0).shape)
        for expert_id in range(stack.shape[0]):
            expert = ExpertTensor(stack, partial(select, expert_id=expert_id), shape)
            yield f"{experts}.{expert_id}.{layer}.{suffix}", expert


def _select(stack: Tensor, expert_id: int, rows: slice, is_transposed: bool) -> Tensor:
    matrix = stack[expert_id]
    return (matrix.T if is_transposed else matrix)[rows]
