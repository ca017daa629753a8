"""The backend in plain torch: it runs on any device, and is the oracle for the others."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.messages import BLOCK_TOKENS
from tokenbus_worker.backends.interface import Backend, Cache, Heads, Matrix, Rotation
from tokenbus_worker.batch import Batch
from tokenbus_worker.devices.interface import Device


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device = device
        # On most CPUs torch multiplies 16-bit matrices several times slower, and widening them changes no value.
        self.dtype = torch.float32 if device.place.type == "cpu" else dtype

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self.device.place, self.dtype, copy=True, memory_format=torch.contiguous_format)

        return Matrix(place(weight), None if bias is None else place(bias), *weight.shape)

    def cache(self, blocks: int, heads: Heads) -> Cache:
        shape = (blocks, heads.kv, BLOCK_TOKENS, heads.size)
        return Cache(self.device.zeros(shape, self.dtype), self.device.zeros(shape, self.dtype), heads)

    def embed(self, batch: Batch, matrix: Matrix, first_token: int) -> Tensor:
        index = batch.tokens[batch.slots, batch.positions] - first_token
        within = index.clamp(0, matrix.outputs - 1)
        return F.embedding(within, matrix.weight) * (index == within)[:, None]

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix.weight, matrix.bias)

    def norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        if update is not None:
            residual += update
        return _normalize(residual.float(), weight, epsilon).to(self.dtype)

    def activate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=1)
        return F.silu(gate) * up

    def rotate_and_store(self, batch: Batch, qkv: Tensor, rotation: Rotation, cache: Cache) -> None:
        heads = cache.heads
        queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], dim=1)
        cos, sin = rotation.angles[batch.positions, None].chunk(2, dim=2)
        for x, scale in ((queries, rotation.query_scale), (keys, rotation.key_scale)):
            low, high = (x.float() if scale is None else _normalize(x.float(), scale, rotation.epsilon)).chunk(2, dim=2)
            x.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))
        blocks, within = batch.tables[batch.slots, batch.positions // BLOCK_TOKENS], batch.positions % BLOCK_TOKENS
        cache.keys[blocks, :, within], cache.values[blocks, :, within] = keys, values

    def attend(self, batch: Batch, qkv: Tensor, cache: Cache, scale: float) -> Tensor:
        heads, slots, positions = cache.heads, batch.slots.tolist(), batch.positions.tolist()
        queries = qkv.unflatten(1, (-1, heads.size))[:, : heads.queries].transpose(0, 1)  # [head, row, size]
        parts = []
        for start, end in itertools.pairwise(batch.starts.tolist()):
            length = positions[end - 1] + 1
            table = batch.tables[slots[start], : -(-length // BLOCK_TOKENS)]
            keys, values = (
                each[table].transpose(0, 1).flatten(1, 2)[:, :length] for each in (cache.keys, cache.values)
            )
            visible = torch.arange(length, device=qkv.device) <= batch.positions[start:end, None]
            part = F.scaled_dot_product_attention(
                queries[None, :, start:end], keys[None], values[None], visible, scale=scale, enable_gqa=True
            )
            parts.append(part[0].transpose(0, 1).flatten(1))
        return torch.cat(parts)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return torch.stack([_choose(row, *draw) for row, draw in zip(logits, draws.tolist(), strict=True)]).int()


def _normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def _choose(logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float) -> Tensor:
    if temperature == 0:
        return logits.argmax()
    weights = ((logits - logits.max()) / temperature).exp()
    if top_k:
        weights = weights * (weights >= weights.topk(int(top_k)).values[-1])
    if top_p < 1:
        ordered = weights.sort(descending=True).values
        sums = ordered.double().cumsum(0)
        weights = weights * (weights >= ordered[(sums < top_p * sums[-1]).sum()])
    sums = (weights * (weights >= min_p)).double().cumsum(0)
    return (sums <= uniform * sums[-1]).sum().clamp(max=len(logits) - 1)
