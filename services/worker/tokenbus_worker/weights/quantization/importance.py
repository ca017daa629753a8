"""Estimating from a matrix alone how much an error in each of its columns costs, which is its input's mean square.

A few inputs of a trained layer are tens to thousands of times as large as the rest, and most of the harm of rounding
comes from their columns. The constants were chosen against the inputs of several trained models.
"""

import torch
from torch import Tensor

ROWS_PER_BLOCK = 64  # Blocks are judged apart, since in a fused layer only the rows of `v_proj` may show an input.
EXPONENT = 2.5
MAX_IMPORTANCE = 1e4
HEAD_SAMPLE_ROWS = 2048
HEAD_MEAN_FACTOR = 10


def estimate_importance(weight: Tensor) -> Tensor:
    """[in_features] in fp32, from 1 for an ordinary column up to MAX_IMPORTANCE.

    Training leaves unusually small weights in the column of a large input, at least for some of the outputs.
    """
    out_features, in_features = weight.shape
    total = torch.zeros(in_features, device=weight.device)
    num_blocks = out_features // ROWS_PER_BLOCK
    if num_blocks == 0:  # With so few rows, chance would decide.
        return total + 1
    for block in weight.tensor_split(num_blocks):
        energies = block.float().square().sum(0)
        smallness = (energies.median() / energies).nan_to_num_(nan=1)  # A block of zeros gives NaN.
        total += smallness.pow_(EXPONENT).clamp_(max=MAX_IMPORTANCE)
    return (total / num_blocks).clamp_(min=1)


def estimate_head_importance(weight: Tensor) -> Tensor:
    """The same for an LM head, where the column of a large input is nearly constant: a softmax ignores its mean."""
    sample = weight[:: max(1, len(weight) // HEAD_SAMPLE_ROWS)].float()
    variance, mean = torch.var_mean(sample, dim=0, correction=0)
    constancy = (mean.square() / variance).nan_to_num_(nan=0)
    return (1 + HEAD_MEAN_FACTOR * constancy).clamp_(max=MAX_IMPORTANCE)
