"""Sharding weights for tensor parallelism: which rows and columns a rank holds, and slicing and fusing them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.grouping import regroup, ungroup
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
    zeros = None if weight.zeros is None else select(weight.zeros)
    return replace(weight, qweight=select(weight.qweight), scales=select(weight.scales), zeros=zeros)


def select_columns(weight: Weight, columns: range) -> Weight:
    """The given range of input features, which may begin or end within a quantization group."""
    if columns == range(weight.shape[1]):
        return weight
    if isinstance(weight, Tensor):
        return weight[:, columns.start : columns.stop : columns.step]
    qweight, g_idx = ungroup(weight, columns)
    return regroup(weight.quant_type, qweight, weight.scales, weight.zeros, g_idx)


def concat_rows(weights: list[Weight]) -> Weight:
    """Fuse layers that share an input. If only some of them are quantized, the result is unquantized."""
    if len(weights) == 1:
        return weights[0]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if len(quantized) == len(weights):
        return _concat_quantized(quantized)
    unquantized = next(weight for weight in weights if isinstance(weight, Tensor))
    return torch.cat([_dequantize(weight).to(unquantized) for weight in weights])


def _dequantize(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight


def _concat_quantized(weights: list[QuantizedWeight]) -> QuantizedWeight:
    first, *others = weights
    for other in others:
        if mismatch := _describe_mismatch(first, other):
            raise FatalError(f"quantized layers that share an input cannot be joined: they differ in {mismatch}")
    qweight = torch.cat([weight.qweight for weight in weights])
    scales = torch.cat([weight.scales for weight in weights])
    zeros = None
    if first.zeros is not None:
        zeros = torch.cat([weight.zeros for weight in weights if weight.zeros is not None])
    return replace(first, qweight=qweight, scales=scales, zeros=zeros)


def _describe_mismatch(weight: QuantizedWeight, other: QuantizedWeight) -> str | None:
    if weight.quant_type != other.quant_type:
        return f"type ({weight.quant_type} and {other.quant_type})"
    if weight.in_features != other.in_features:
        return f"inputs ({weight.in_features} and {other.in_features})"
    if weight.group_size != other.group_size:
        return f"group size ({weight.group_size} and {other.group_size})"
    if weight.input_perm is None or other.input_perm is None:
        same_order = weight.input_perm is other.input_perm
    else:
        same_order = torch.equal(weight.input_perm, other.input_perm)
    return None if same_order else "act-order (g_idx)"
