"""Sharding weights for tensor parallelism: which rows and columns a rank holds, and slicing and fusing them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenbus_worker.weights.quantization.grouping import regroup, select_blocks, ungroup
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight


@dataclass(frozen=True)
class Shard:
    """One dimension of a weight: its size over all ranks, and the range that this rank holds."""

    size: int
    local: range

    @classmethod
    def whole(cls, size: int) -> "Shard":
        return cls(size, range(size))

    def scaled(self, factor: int) -> "Shard":
        """The same shard in smaller units: `heads.scaled(head_dim)` turns heads into features."""
        return Shard(self.size * factor, range(self.local.start * factor, self.local.stop * factor))


@dataclass(frozen=True)
class WeightSlice:
    """The rows (output features) that this rank holds of one stored layer."""

    name: str  # The layer's name, without ".weight".
    out_features: int  # The number of rows that are stored.
    rows: list[range]

    @classmethod
    def whole(cls, name: str, out_features: int) -> "WeightSlice":
        return cls(name, out_features, [range(out_features)])

    @classmethod
    def sharded(cls, name: str, *shards: Shard) -> "WeightSlice":
        """Pass one shard for a plain layer, or one for every section of a fused layer such as `qkv_proj`."""
        rows = []
        offset = 0
        for shard in shards:
            rows.append(range(offset + shard.local.start, offset + shard.local.stop))
            offset += shard.size
        return cls(name, out_features=offset, rows=rows)


def select_rows(weight: Weight, rows: list[range]) -> Weight:
    """The given ranges of output features, in the given order."""

    def select(matrix: Tensor) -> Tensor:
        sections = [matrix[span.start : span.stop : span.step] for span in rows]
        return sections[0] if len(sections) == 1 else torch.cat(sections)

    if isinstance(weight, Tensor):
        return select(weight)
    return weight.with_tensors({name: select(values) for name, values in weight.row_tensors().items()})


def select_columns(weight: Weight, columns: range) -> Weight:
    """The given range of input features, which may begin or end within a quantization group."""
    if columns == range(weight.shape[1]):
        return weight
    if isinstance(weight, Tensor):
        return weight[:, columns.start : columns.stop : columns.step]
    if weight.zeros is None and weight.quant_type != "fp8":  # GGUF's types, whose groups are small already
        return select_blocks(weight, columns)
    qweight, g_idx = ungroup(weight, columns)
    selected = regroup(weight.quant_type, qweight, weight.scales, weight.zeros, g_idx)
    return replace(selected, has_channel_scales=weight.has_channel_scales)


def fuse_rows(weights: list[Weight]) -> list[Weight]:
    """Fuse layers that share an input. Only neighbours of one layout become one weight, so none changes its type."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and _can_fuse(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_concat_rows(run) for run in runs]


def layout_of(weight: Weight) -> Hashable:
    """All that the matrices of a stack must share, but for the number of rows."""
    if isinstance(weight, Tensor):
        return weight.dtype, weight.shape[1]
    tensors = tuple((name, values.dtype, values.shape[1]) for name, values in weight.row_tensors().items())
    return weight.quant_type, weight.in_features, weight.has_channel_scales, tensors


def _can_fuse(weight: Weight, other: Weight) -> bool:
    if layout_of(weight) != layout_of(other):
        return False
    if isinstance(weight, Tensor) or isinstance(other, Tensor):
        return True
    if weight.input_perm is None or other.input_perm is None:
        return weight.input_perm is other.input_perm
    return torch.equal(weight.input_perm, other.input_perm)


def _concat_rows(weights: list[Weight]) -> Weight:
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    tensors = [weight.row_tensors() for weight in weights if isinstance(weight, QuantizedWeight)]
    return first.with_tensors({name: torch.cat([each[name] for each in tensors]) for name in tensors[0]})
