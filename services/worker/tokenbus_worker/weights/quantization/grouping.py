"""Converting between a `g_idx`, which allows any grouping of the inputs, and the equal groups that the kernels need."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import (
    CODE_BITS,
    GROUP_SIZES,
    SUPER_BLOCK_SIZE,
    QuantizedWeight,
    QuantType,
)

GROUP_OVERHEAD_BITS = 32  # A group has an fp16 scale and an fp16 zero, or an fp32 scale.
PADDING = -1  # The entry of `input_perm` for a column that multiplies no input.


def regroup(
    quant_type: QuantType, qweight: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: Tensor
) -> QuantizedWeight:
    """Sort the inputs by stored group, and pad and split every stored group into groups of one of GROUP_SIZES.

    qweight: [out_features, in_features], unpacked.
    scales and zeros: [out_features, num_stored_groups].
    g_idx: [in_features], the stored group of every input feature.
    """
    device = qweight.device
    in_features = len(g_idx)
    g_idx = g_idx.long().cpu()
    stored_sizes = g_idx.bincount()
    group_size = _choose_group_size(quant_type, stored_sizes)
    num_splits = _num_splits(stored_sizes, group_size)

    input_perm = _build_input_perm(g_idx, padding=num_splits * group_size - stored_sizes)
    is_in_order = torch.equal(input_perm[:in_features], torch.arange(in_features, dtype=torch.int32))
    is_padded = len(input_perm) > in_features
    if is_padded or not is_in_order:
        qweight = qweight.index_select(1, input_perm.clamp(min=0).to(device))
        qweight.masked_fill_((input_perm == PADDING).to(device), 0)

    stored_groups = torch.repeat_interleave(num_splits).to(device)  # [num_groups]: where a new group comes from
    return QuantizedWeight(
        quant_type,
        qweight.contiguous(),
        scales=scales.index_select(1, stored_groups),
        zeros=None if zeros is None else zeros.index_select(1, stored_groups),
        in_features=in_features,
        input_perm=None if is_in_order else input_perm.to(device),
    )


def ungroup(weight: QuantizedWeight, features: range) -> tuple[Tensor, Tensor]:
    """The `qweight` and the `g_idx` of a range of input features, as `regroup` takes them."""
    columns = weight.input_columns()[features.start : features.stop : features.step]
    qweight = weight.qweight.index_select(1, columns.to(weight.qweight.device))
    g_idx = columns // weight.group_size
    return qweight, g_idx


def select_blocks(weight: QuantizedWeight, features: range) -> QuantizedWeight:
    """A range of input features, in the groups and super-blocks that they have. Other columns there become padding."""
    group_size = weight.group_size
    block_size = group_size if weight.super_scales is None else SUPER_BLOCK_SIZE
    wanted_columns = weight.input_columns()[features.start : features.stop : features.step]
    blocks = (wanted_columns // block_size).unique()
    groups_per_block = block_size // group_size
    groups = (blocks[:, None] * groups_per_block + torch.arange(groups_per_block)).flatten()
    groups = groups[groups <= wanted_columns.max() // group_size]  # The last super-block may be short.

    device = weight.qweight.device
    tensors = {}
    for name, values in weight.row_tensors().items():
        if name == "qweight":
            tensors[name] = values.unflatten(1, (-1, group_size)).index_select(1, groups.to(device)).flatten(1)
        else:
            tensors[name] = values.index_select(1, (blocks if name.startswith("super_") else groups).to(device))
    in_order = torch.arange(len(features), dtype=torch.int32)
    input_perm = torch.full((weight.qweight.shape[1],), PADDING, dtype=torch.int32)
    input_perm[wanted_columns] = in_order
    input_perm = input_perm.view(-1, group_size)[groups].flatten()
    is_in_order = torch.equal(input_perm[: len(features)], in_order)
    return replace(
        weight.with_tensors(tensors), in_features=len(features), input_perm=None if is_in_order else input_perm
    )


def _choose_group_size(quant_type: QuantType, stored_sizes: Tensor) -> int:
    """The group size that takes the least memory. Large groups need more padding, and small ones more scales."""
    bits = CODE_BITS[quant_type]

    def bits_per_row(group_size: int) -> int:
        num_groups = int(_num_splits(stored_sizes, group_size).sum())
        return num_groups * (group_size * bits + GROUP_OVERHEAD_BITS)

    return min(GROUP_SIZES, key=bits_per_row)


def _num_splits(stored_sizes: Tensor, group_size: int) -> Tensor:
    """[num_stored_groups]: how many groups of `group_size` a stored group becomes."""
    return (stored_sizes + group_size - 1) // group_size


def _build_input_perm(g_idx: Tensor, padding: Tensor) -> Tensor:
    """The input features sorted by stored group, with `padding[group]` padding columns after every stored group."""
    in_features = len(g_idx)
    sorted_features = g_idx.argsort(stable=True)
    padding_before = padding.cumsum(0) - padding
    columns = torch.arange(in_features) + padding_before[g_idx[sorted_features]]
    input_perm = torch.full((in_features + int(padding.sum()),), PADDING, dtype=torch.int32)
    input_perm[columns] = sorted_features.int()
    return input_perm
