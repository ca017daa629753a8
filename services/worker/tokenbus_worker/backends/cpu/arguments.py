"""Tensors as the numbers that module.cpp takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenbus_worker.backends.interface import Cache, Matrix
from tokenbus_worker.batch import Batch
from tokenbus_worker.weights.coded import Coded, Weight

WEIGHT_TYPES = [torch.float32, torch.float16, torch.bfloat16, "int4", "int8", "fp8"]
CACHE_TYPES = {"auto": torch.float16, "int8": torch.int8, "fp8": torch.uint8}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def as_rows(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), x.stride()[0])


def as_matrix(matrix: Matrix) -> tuple[int, ...]:
    weight, coding = matrix.weight, matrix.coding
    kind = WEIGHT_TYPES.index(coding.type if coding else weight.dtype)
    groups = (coding.columns, coding.group_size, address(coding.sources)) if coding else (0, 0, 0)
    return kind, weight.data_ptr(), address(matrix.bias), weight.shape[1], matrix.inputs, *groups


def as_cache(cache: Cache) -> tuple[int, ...]:
    kind, heads = list(CACHE_TYPES.values()).index(cache.keys.dtype), cache.heads
    return kind, *map(address, (cache.keys, cache.values, cache.scales)), heads.queries, heads.kv, heads.size


def as_batch(batch: Batch) -> tuple[int, ...]:
    tensors = batch.slots, batch.positions, batch.states, batch.tokens, batch.tables
    return batch.rows, *map(Tensor.data_ptr, tensors), batch.tokens.stride()[0]


def stack_sources(weights: Sequence[Weight]) -> Tensor | None:
    """[matrix, column], unless all of them are in order."""
    coded = [weight for weight in weights if isinstance(weight, Coded)]
    if all(weight.sources is None for weight in coded):
        return None
    in_order = torch.arange(coded[0].codes.shape[1], dtype=torch.int32)
    in_order[coded[0].inputs :] = -1
    return torch.stack([in_order if weight.sources is None else weight.sources for weight in coded])
