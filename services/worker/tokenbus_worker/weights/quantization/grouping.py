"""Lays out columns that share scales in any pattern as the even groups of the coded form."""

import torch
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import GROUP_SIZES, QuantizedWeight, QuantType

GROUP_BITS = 32  # an fp16 scale and zero, or an fp32 scale


def regroup(
    code_type: QuantType, codes: Tensor, scales: Tensor, zeros: Tensor | None, owners: Tensor
) -> QuantizedWeight:
    """codes: [outputs, inputs]. scales and zeros: [outputs, any]. owners: [inputs], the scale that each input has."""
    inputs, place = len(owners), codes.device
    owners = owners.long().cpu()
    sizes = owners.bincount()
    code_bits = 4 if code_type == "int4" else 8
    size = min(GROUP_SIZES, key=lambda size: int(_groups(sizes, size).sum()) * (size * code_bits + GROUP_BITS))
    groups = _groups(sizes, size)
    padding = groups * size - sizes
    order = owners.argsort(stable=True)
    sources = torch.full((int(groups.sum()) * size,), -1, dtype=torch.int32)
    sources[torch.arange(inputs) + (padding.cumsum(0) - padding)[owners[order]]] = order.int()
    in_order = torch.equal(sources[:inputs], torch.arange(inputs, dtype=torch.int32))
    if not in_order or len(sources) > inputs:
        codes = codes.index_select(1, sources.clamp(min=0).to(place)).masked_fill_((sources < 0).to(place), 0)
    kept = torch.repeat_interleave(groups).to(place)
    return QuantizedWeight(
        code_type,
        codes.contiguous(),
        scales.index_select(1, kept),
        None if zeros is None else zeros.index_select(1, kept),
        inputs,
        None if in_order else sources.to(place),
    )


def ungroup(weight: QuantizedWeight, columns: range) -> tuple[Tensor, Tensor]:
    """The codes and the owners of those inputs, as `regroup` takes them."""
    places = weight.input_columns()[columns.start : columns.stop : columns.step]
    return weight.codes.index_select(1, places), places // weight.group_size


def _groups(sizes: Tensor, size: int) -> Tensor:
    return (sizes + size - 1) // size
