"""Cuts matrices into the parts that members hold, and joins those that share an input."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.quantization.grouping import regroup, ungroup
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight


def take_rows(weight: Weight, rows: list[range]) -> Weight:
    def take(matrix: Tensor) -> Tensor:
        parts = [matrix[span.start : span.stop : span.step] for span in rows]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    if isinstance(weight, Tensor):
        return take(weight)
    zeros = None if weight.zeros is None else take(weight.zeros)
    return replace(weight, codes=take(weight.codes), scales=take(weight.scales), zeros=zeros)


def take_columns(weight: Weight, columns: range) -> Weight:
    if columns == range(weight.shape[1]):
        return weight
    if isinstance(weight, Tensor):
        return weight[:, columns.start : columns.stop : columns.step]
    codes, owners = ungroup(weight, columns)
    return regroup(weight.type, codes, weight.scales, weight.zeros, owners)


def join_rows(weights: list[Weight]) -> Weight:
    if len(weights) == 1:
        return weights[0]
    coded = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if len(coded) < len(weights):
        plain = next(weight for weight in weights if isinstance(weight, Tensor))
        return torch.cat([(w.dequantize() if isinstance(w, QuantizedWeight) else w).to(plain) for w in weights])
    first = coded[0]
    for other in coded[1:]:
        if reason := _difference(first, other):
            raise FatalError(f"quantized layers that share an input cannot be joined: they differ in {reason}")
    return replace(
        first,
        codes=torch.cat([weight.codes for weight in coded]),
        scales=torch.cat([weight.scales for weight in coded]),
        zeros=None if first.zeros is None else torch.cat([w.zeros for w in coded if w.zeros is not None]),
    )


def _difference(one: QuantizedWeight, other: QuantizedWeight) -> str | None:
    if one.type != other.type:
        return f"type ({one.type} and {other.type})"
    if one.in_features != other.in_features:
        return f"inputs ({one.in_features} and {other.in_features})"
    if one.group_size != other.group_size:
        return f"group size ({one.group_size} and {other.group_size})"
    if one.input_perm is None or other.input_perm is None:
        same_order = one.input_perm is other.input_perm
    else:
        same_order = torch.equal(one.input_perm, other.input_perm)
    return None if same_order else "act-order (g_idx)"
