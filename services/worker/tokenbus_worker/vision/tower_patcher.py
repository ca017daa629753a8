"""Loading the weights of transformers' vision modules, and making them compute in pieces, on the backend."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from tokenbus_worker.backends.interface import Activation, Matrix
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.vision.slices import Slicer

ATTENTION_NAME = "tokenbus_vision"
# torch rounds these differently at the end of each thread's share, so the result would depend on --threads.
ACTIVATIONS: dict[str, Activation] = {"GELUTanh": "gelu_tanh", "GELUActivation": "gelu", "GELU": "gelu"}
MIN_PIECE_ROWS = 64
ACTIVATION_FLOPS = 400  # that an activation of one element takes the time of


def patch_tower(model: nn.Module, loader: WeightLoader, slicer: Slicer) -> None:
    """`model` has its parameters on the meta device. The backend must be its own, since it holds buffers in a pause."""
    pieces = _Pieces(loader, slicer)
    module: Any
    for name, module in model.named_modules():
        module.slicer = slicer
        if type(module) is nn.Linear:
            matrix = loader.replicated(name, module.out_features, module.in_features, bias=module.bias is not None)
            _replace_layer(module, partial(pieces.linear, matrix), loader)
        elif isinstance(module, nn.Conv2d | nn.Conv3d) and module.stride == module.kernel_size:
            matrix = _pack_convolution(name, module, loader)
            _replace_layer(module, partial(pieces.embed_patches, matrix, module.kernel_size), loader)
        else:
            if activation := ACTIVATIONS.get(type(module).__name__):
                module.forward = partial(pieces.activate, activation)
            _load_tensors(name, module, loader)


def _replace_layer(module: Any, forward: Callable[[Tensor], Tensor], loader: WeightLoader) -> None:
    module.forward = forward
    # The modelling code reads the weight's type and device.
    empty = torch.empty(0, dtype=loader.backend.dtype, device=loader.device.place)
    module.weight = nn.Parameter(empty, requires_grad=False)
    module.bias = None


def _pack_convolution(name: str, module: Any, loader: WeightLoader) -> Matrix:
    weight = loader.checkpoint.tensor(f"{name}.weight", tuple(module.weight.shape)).to(loader.checkpoint.dtype)
    bias = None if module.bias is None else loader.parameter(f"{name}.bias", module.out_channels)
    return loader.backend.pack_matrix(weight.flatten(1), bias)


def _load_tensors(module_name: str, module: nn.Module, loader: WeightLoader) -> None:
    """A buffer that the checkpoint lacks keeps its computed value."""
    for attribute, current in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        name = f"{module_name}.{attribute}"
        is_stored = current.is_meta or loader.checkpoint.has(name)
        tensor = loader.checkpoint.tensor(name, tuple(current.shape)) if is_stored else current
        tensor = tensor.to(loader.device.place, current.dtype, copy=True)
        is_parameter = isinstance(current, nn.Parameter)
        setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


class _Pieces:
    """Operations on [..., num_features] that are cut by rows. The cuts depend on the shapes alone."""

    def __init__(self, loader: WeightLoader, slicer: Slicer) -> None:
        self._backend = loader.backend
        self._slicer = slicer

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        flops_per_row = 2 * matrix.in_features * matrix.out_features
        return self._by_rows(partial(self._backend.linear, matrix=matrix), x, flops_per_row)

    def activate(self, activation: Activation, x: Tensor) -> Tensor:
        return self._by_rows(
            lambda rows: self._backend.activate(rows, None, activation), x, ACTIVATION_FLOPS * x.shape[-1]
        )

    def embed_patches(self, matrix: Matrix, kernel_size: tuple[int, ...], x: Tensor) -> Tensor:
        """A convolution whose windows do not overlap is a linear layer. [batch, channel, *axes] goes in and out."""
        for axis, size in enumerate(kernel_size, start=2):
            x = x.unfold(axis, size, size)
        num_axes = len(kernel_size)
        patches = x.movedim(1, 1 + num_axes).flatten(1 + num_axes)
        return self.linear(matrix, patches).movedim(-1, 1)

    def _by_rows(self, operation: Callable[[Tensor], Tensor], x: Tensor, flops_per_row: int) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._backend.dtype).contiguous()
        piece_len = max(MIN_PIECE_ROWS, int(self._slicer.piece_flops // flops_per_row))
        self._slicer.count(len(rows[:piece_len]) * flops_per_row)
        output = operation(rows[:piece_len]).contiguous()
        if len(rows) > piece_len:
            first_piece = output
            output = first_piece.new_empty(len(rows), first_piece.shape[1])
            output[:piece_len] = first_piece
            for start in range(piece_len, len(rows), piece_len):
                piece = rows[start : start + piece_len]
                self._slicer.count(len(piece) * flops_per_row)
                output[start : start + piece_len] = operation(piece)
        return output.view(*x.shape[:-1], output.shape[1])


def _attend_in_pieces(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers' attention interface, for an encoder: [batch, head, row, dim] in, [batch, row, head, dim] out."""
    batch_size, num_heads, num_rows, head_dim = query.shape
    flops_per_row = 4 * batch_size * num_heads * key.shape[2] * head_dim
    piece_len = max(MIN_PIECE_ROWS, math.floor(module.slicer.piece_flops / flops_per_row))
    outputs = []
    for start in range(0, num_rows, piece_len):
        rows = slice(start, start + piece_len)
        module.slicer.count(query[:, :, rows].shape[2] * flops_per_row)
        output = scaled_dot_product_attention(
            query[:, :, rows],
            key,
            value,
            attn_mask=None if attention_mask is None else attention_mask[:, :, rows],
            scale=kwargs.get("scaling"),
            enable_gqa=key.shape[1] != num_heads,
        )
        outputs.append(output.transpose(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


AttentionInterface.register(ATTENTION_NAME, _attend_in_pieces)
AttentionMaskInterface.register(ATTENTION_NAME, sdpa_mask)
