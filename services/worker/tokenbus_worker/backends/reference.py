"""The backend in plain torch: it runs on any device, and is the oracle for the others."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import (
    KV_CACHE_MAX,
    Activation,
    AttentionParams,
    Backend,
    DeltaNetParams,
    HeadConfig,
    KVCache,
    KVCacheDtype,
    Matrix,
    NormParams,
    RopeParams,
)
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight

KV_TYPES = {"int8": torch.int8, "fp8": torch.uint8}  # few of torch's operations take fp8, so its bits are kept
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device = device
        # On most CPUs torch multiplies 16-bit matrices several times slower, and widening them changes no value.
        self.dtype = torch.float32 if device.place.type == "cpu" else dtype

    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        outputs, inputs = weight.shape
        return Matrix(self._place(weight), None if bias is None else self._place(bias), outputs, inputs)

    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        outputs, inputs = weights[0].shape
        return Matrix(torch.stack(list(map(self._place, weights))), None, outputs, inputs)

    def _place(self, weight: Weight) -> Tensor:
        dense = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
        return dense.to(self.device.place, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def allocate_kv_cache(self, blocks: int, heads: HeadConfig, kv_type: KVCacheDtype) -> KVCache:
        shape, dtype = (blocks, heads.num_kv_heads, BLOCK_SIZE, heads.head_dim), KV_TYPES.get(kv_type, self.dtype)
        scales = (
            None if kv_type == "auto" else self.device.zeros((blocks, heads.num_kv_heads, 2, BLOCK_SIZE), torch.float32)
        )
        return KVCache(self.device.zeros(shape, dtype), self.device.zeros(shape, dtype), heads, scales)

    def gather_token_ids(self, batch: Batch) -> Tensor:
        return batch.token_ids[batch.slots, batch.positions]

    def embed(self, indices: Tensor, matrix: Matrix, first: int = 0, scale: float = 1.0) -> Tensor:
        within = (indices - first).clamp(0, matrix.out_features - 1)
        return F.embedding(within, matrix.weight).mul_((indices - first == within)[:, None] * scale)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix.weight, matrix.bias)

    def grouped_linear(self, x: Tensor, stack: Matrix, choices: Tensor) -> Tensor:
        x, out = x.repeat_interleave(len(choices) // len(x), 0), x.new_zeros(len(choices), stack.out_features)
        for choice in set(choices.tolist()) - {-1}:
            out[choices == choice] = F.linear(x[choices == choice], stack.weight[choice])
        return out

    def topk_softmax(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        weights, choices = logits.float().softmax(1).topk(count)
        return choices.int().flatten(), (weights / weights.sum(1, keepdim=True) if normalize else weights).flatten()

    def moe_combine(self, x: Tensor, weights: Tensor, count: int) -> Tensor:
        return (x * weights[:, None]).reshape(-1, count, x.shape[1]).sum(1).to(self.dtype)

    def add(self, x: Tensor, update: Tensor) -> None:
        x += update

    def norm(self, residual: Tensor, update: Tensor | None, scale: NormParams) -> Tensor:
        if update is not None:
            residual += update
        x = residual.float()
        if scale.bias is None:
            return _normalize(x, scale.weight, scale.epsilon).to(self.dtype)
        return F.layer_norm(x, x.shape[1:], scale.weight, scale.bias, scale.epsilon).to(self.dtype)

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](x) if factor is None else ACTIVATIONS[activation](x) * factor

    def rope_and_cache(self, batch: Batch, qkv: Tensor, rotation: RopeParams, cache: KVCache) -> None:
        heads = cache.heads
        queries, keys, values = qkv.unflatten(1, (-1, heads.head_dim)).split(
            [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], dim=1
        )
        for x, scale in ((queries, rotation.q_norm_weight), (keys, rotation.k_norm_weight)):
            wide = x.float() if scale is None else _normalize(x.float(), scale, rotation.epsilon)
            if rotation.cos_sin_cache is not None:
                cos, sin = rotation.cos_sin_cache[batch.positions, None].chunk(2, dim=2)
                low, high, rest = wide.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
                wide = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
            x.copy_(wide)
        blocks, within = batch.block_tables[batch.slots, batch.positions // BLOCK_SIZE], batch.positions % BLOCK_SIZE
        for half, (memory, x) in enumerate(((cache.keys, keys), (cache.values, values))):
            if cache.scales is not None:
                x, cache.scales[blocks, :, half, within] = _narrow(x.float(), memory.dtype)
            memory[blocks, :, within] = x

    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, focus: AttentionParams) -> Tensor:
        heads, slots, parts = cache.heads, batch.slots.tolist(), []
        queries = qkv.unflatten(1, (-1, heads.head_dim))[:, : heads.num_heads].transpose(0, 1)  # [head, row, size]
        for rows, position, _ in _sequences(batch):
            length = position + rows.stop - rows.start
            table = batch.block_tables[slots[rows.start], : -(-length // BLOCK_SIZE)]
            keys, values = (_read(cache, half, table)[:, :length].to(qkv.dtype) for half in range(2))
            behind = batch.positions[rows, None] - torch.arange(length, device=qkv.device)
            visible = (behind >= 0) & (behind < (focus.sliding_window or length))
            if focus.softcap:
                keys, values = (
                    each.repeat_interleave(heads.num_heads // heads.num_kv_heads, 0) for each in (keys, values)
                )
                scores = torch.tanh(queries[:, rows] @ keys.mT * (focus.scale / focus.softcap)) * focus.softcap
                part = scores.masked_fill(~visible, -torch.inf).softmax(2) @ values
            else:
                part = F.scaled_dot_product_attention(
                    queries[None, :, rows], keys[None], values[None], visible, scale=focus.scale, enable_gqa=True
                )[0]
            parts.append(part.transpose(0, 1).flatten(1))
        return torch.cat(parts)

    def causal_conv1d(self, batch: Batch, x: Tensor, taps: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        parts = []
        for rows, position, place in _sequences(batch):
            inputs = torch.cat([states[place] if position else torch.zeros_like(states[place]), x[rows].float()])
            states[place] = inputs[rows.stop - rows.start :]
            parts.append((inputs.unfold(0, len(taps), 1) * taps.T).sum(2) + (0 if bias is None else bias))
        return torch.cat(parts).to(self.dtype)

    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, delta: DeltaNetParams, states: Tensor
    ) -> Tensor:
        _, heads, key_size, value_size = states.shape
        *both, values = qkv.float().split([delta.num_key_heads * key_size] * 2 + [heads * value_size], dim=1)
        both = [each.unflatten(1, (-1, key_size)).repeat_interleave(heads // delta.num_key_heads, 1) for each in both]
        queries, keys = (each * torch.rsqrt(each.square().sum(2, keepdim=True) + 1e-6) for each in both)
        values, (b, a) = values.unflatten(1, (heads, value_size)), gates.float().chunk(2, dim=1)
        strengths, decays = b.sigmoid(), torch.exp(-delta.decay_rates * F.softplus(a + delta.dt_bias))
        out = torch.empty_like(values, memory_format=torch.contiguous_format)
        for rows, position, place in _sequences(batch):
            state = states[place] if position else states[place].zero_()
            for row in range(rows.start, rows.stop):
                state *= decays[row, :, None, None]
                surprise = (values[row, :, None] - keys[row, :, None] @ state) * strengths[row, :, None, None]
                state += keys[row, :, :, None] * surprise
                out[row] = (queries[row, :, None] @ state)[:, 0] * key_size**-0.5
        return out.flatten(1).to(self.dtype)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        return torch.stack([_choose(row, *draw) for row, draw in zip(logits, draws.tolist(), strict=True)]).int()


def _sequences(batch: Batch) -> Iterator[tuple[slice, int, int]]:
    """Each one's rows, first position and state."""
    positions, states = batch.positions.tolist(), batch.state_slots.tolist()
    for start, end in itertools.pairwise(batch.query_start_loc.tolist()):
        yield slice(start, end), positions[start], states[start]


def _normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def _narrow(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The 8-bit codes of [row, head, size], and a scale for each row and head."""
    scales = (x.abs().amax(2) / KV_CACHE_MAX["int8" if dtype == torch.int8 else "fp8"]).clamp(min=1e-20)
    x = x / scales[..., None]
    return x.round().to(dtype) if dtype == torch.int8 else x.to(torch.float8_e4m3fn).view(dtype), scales


def _read(cache: KVCache, half: int, table: Tensor) -> Tensor:
    """Keys or values as [kv head, position, size]."""
    x = (cache.keys, cache.values)[half][table]
    if cache.scales is not None:
        x = (x if x.dtype == torch.int8 else x.view(torch.float8_e4m3fn)).float() * cache.scales[
            table, :, half, :, None
        ]
    return x.transpose(0, 1).flatten(1, 2)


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
