"""Tensors as the numbers that module.cpp takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import KVCache, Matrix

WEIGHT_TYPES = [torch.float32, torch.float16, torch.bfloat16, "int4", "int8", "fp8", "compact"]
CACHE_TYPES = {"auto": torch.float16, "int8": torch.int8, "fp8": torch.uint8}


@dataclass(frozen=True, kw_only=True)
class CompactMatrix(Matrix):
    """As in compact.h."""

    heads: Tensor
    patches: Tensor


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def as_rows(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), x.stride()[0])


def as_matrix(matrix: Matrix) -> tuple[int, ...]:
    weight, coding = matrix.weight, matrix.quant
    if isinstance(matrix, CompactMatrix):
        kind, extras = WEIGHT_TYPES.index("compact"), (address(matrix.heads), address(matrix.patches), 0)
    elif coding:
        kind, extras = WEIGHT_TYPES.index(coding.type), (coding.columns, coding.group_size, address(coding.input_perm))
    else:
        kind, extras = WEIGHT_TYPES.index(weight.dtype), (0, 0, 0)
    return kind, weight.data_ptr(), address(matrix.bias), weight.shape[1], matrix.in_features, *extras


def as_cache(cache: KVCache) -> tuple[int, ...]:
    kind, heads = list(CACHE_TYPES.values()).index(cache.keys.dtype), cache.heads
    return (
        kind,
        *map(address, (cache.keys, cache.values, cache.scales)),
        heads.num_heads,
        heads.num_kv_heads,
        heads.head_dim,
    )


def as_batch(batch: Batch) -> tuple[int, ...]:
    tensors = batch.slots, batch.positions, batch.state_slots, batch.token_ids, batch.block_tables
    return batch.num_tokens, *map(Tensor.data_ptr, tensors), batch.token_ids.stride()[0]
