"""The backend in plain torch: it runs on any device, and the other backends are checked against it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import (
    KV_CACHE_MAX,
    SWIGLU_OAI_ALPHA,
    SWIGLU_OAI_LIMIT,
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
    RoutingParams,
    ScanParams,
)
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight

KV_CODE_DTYPES = {"int8": torch.int8, "fp8": torch.uint8}  # few of torch's operations take fp8, so its bits are kept
KEYS = 0  # an index into `KVCache.scales`
VALUES = 1
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "swiglu_oai": lambda x: (
        x.clamp(max=SWIGLU_OAI_LIMIT) * (SWIGLU_OAI_ALPHA * x.clamp(max=SWIGLU_OAI_LIMIT)).sigmoid()
    ),
}


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device = device
        # On most CPUs torch multiplies 16-bit matrices several times slower, and widening them changes no value.
        self.dtype = torch.float32 if device.place.type == "cpu" else dtype

    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        out_features, in_features = weight.shape
        device_bias = None if bias is None else self._to_device(bias)
        return Matrix(self._to_device(weight), device_bias, out_features, in_features)

    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        out_features, in_features = weights[0].shape
        stacked = torch.stack([self._to_device(weight) for weight in weights])
        return Matrix(stacked, None, out_features, in_features)

    def write_matrix(self, stack: Matrix, index: int, weight: Tensor) -> None:
        stack.weight[index].copy_(self.device.upload(weight.contiguous().numpy()))

    def _to_device(self, weight: Weight) -> Tensor:
        dense = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
        return dense.to(self.device.place, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def allocate_kv_cache(self, num_blocks: int, heads: HeadConfig, kv_cache_dtype: KVCacheDtype) -> KVCache:
        shape = (num_blocks, heads.num_kv_heads, BLOCK_SIZE, heads.head_dim)
        dtype = KV_CODE_DTYPES.get(kv_cache_dtype, self.dtype)
        scales = None
        if kv_cache_dtype != "auto":
            scales = self.device.zeros((num_blocks, heads.num_kv_heads, 2, BLOCK_SIZE), torch.float32)
        keys = self.device.zeros(shape, dtype)
        values = keys if heads.is_latent else self.device.zeros(shape, dtype)
        return KVCache(keys, values, heads, scales)

    def gather_token_ids(self, batch: Batch) -> Tensor:
        return batch.token_ids[batch.slots, batch.positions]

    def embed(self, indices: Tensor, matrix: Matrix, first_index: int = 0, scale: float = 1.0) -> Tensor:
        rows = indices - first_index
        clamped_rows = rows.clamp(0, matrix.out_features - 1)
        is_in_shard = rows == clamped_rows
        return F.embedding(clamped_rows, matrix.weight).mul_(is_in_shard[:, None] * scale)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix.weight, matrix.bias)

    def grouped_linear(self, x: Tensor, stack: Matrix, matrix_ids: Tensor) -> Tensor:
        x = x.repeat_interleave(len(matrix_ids) // len(x), 0)
        out = x.new_zeros(len(matrix_ids), stack.out_features)
        for matrix_id in set(matrix_ids.tolist()) - {-1}:
            rows = matrix_ids == matrix_id
            out[rows] = F.linear(x[rows], stack.weight[matrix_id])
        return out

    def head_matrix_ids(self, batch: Batch, num_heads: int, by_adapter: bool) -> Tensor:
        heads = torch.arange(num_heads, dtype=torch.int32, device=self.device.place)
        if not by_adapter:
            return heads.repeat(batch.num_tokens)
        return (batch.adapter_indices[:, None] * num_heads + heads).clamp_(min=-1).flatten()

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def select_experts(self, logits: Tensor, params: RoutingParams) -> tuple[Tensor, Tensor]:
        scores = logits.float().sigmoid() if params.scoring == "sigmoid" else logits.float().softmax(1)
        priorities = scores if params.selection_bias is None else scores + params.selection_bias
        if params.top_k_groups < params.num_groups:
            groups = priorities.unflatten(1, (params.num_groups, -1))
            group_scores = groups.topk(2).values.sum(2)
            worst_groups = group_scores.topk(params.num_groups - params.top_k_groups, largest=False).indices
            penalties = torch.zeros_like(group_scores).scatter_(1, worst_groups, -torch.inf)
            priorities = (groups + penalties[:, :, None]).flatten(1)
        topk_ids = priorities.topk(params.top_k).indices
        topk_weights = scores.gather(1, topk_ids)
        if params.renormalize:
            topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + 1e-20)
        if params.expert_scales is not None:
            topk_weights = topk_weights * params.expert_scales[topk_ids]
        return topk_ids.int().flatten(), topk_weights.flatten()

    def moe_combine(self, x: Tensor, topk_weights: Tensor, top_k: int) -> Tensor:
        weighted = x * topk_weights[:, None]
        return weighted.reshape(-1, top_k, x.shape[1]).sum(1).to(self.dtype)

    def add(self, x: Tensor, update: Tensor, update_scale: float = 1.0, sum_scale: float = 1.0) -> None:
        x.add_(update, alpha=update_scale)
        if sum_scale != 1:
            x *= sum_scale

    def norm(self, residual: Tensor, update: Tensor | None, params: NormParams) -> Tensor:
        if update is not None:
            residual += update
        x = residual.float()
        if params.bias is None:
            return _rms_norm(x, params.weight, params.epsilon).to(self.dtype)
        return F.layer_norm(x, x.shape[1:], params.weight, params.bias, params.epsilon).to(self.dtype)

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        activated = ACTIVATIONS[activation](x)
        if factor is None:
            return activated
        if activation == "swiglu_oai":
            factor = factor.clamp(-SWIGLU_OAI_LIMIT, SWIGLU_OAI_LIMIT) + 1
        return activated * factor

    def rope_and_cache(self, batch: Batch, qkv: Tensor, params: RopeParams, cache: KVCache) -> None:
        heads = cache.heads
        by_head = qkv.unflatten(1, (-1, heads.head_dim))  # [row, head, dim]
        queries = by_head[:, : heads.num_heads]
        rope_positions = batch.positions + batch.rope_offsets
        queries.copy_(_norm_and_rope(queries, rope_positions, params, params.q_norm_weight))
        if params.q_scales is not None:
            queries *= params.q_scales[batch.positions, None, None]
        if qkv.shape[1] == heads.q_size:
            return

        keys = by_head[:, heads.num_heads : heads.num_heads + heads.num_kv_heads]
        values = by_head[:, -heads.num_kv_heads :]  # In a latent cache, these are the keys.
        keys.copy_(_norm_and_rope(keys, rope_positions, params, params.k_norm_weight))
        if params.v_norm_weight is not None:
            values.copy_(_rms_norm(values.float(), params.v_norm_weight, params.epsilon))

        block_ids = batch.block_tables[batch.slots, batch.positions // BLOCK_SIZE]
        offsets = batch.positions % BLOCK_SIZE
        if cache.scales is not None:
            keys, key_scales = _quantize_kv(keys.float(), cache.keys.dtype)
            values, value_scales = _quantize_kv(values.float(), cache.values.dtype)
            cache.scales[block_ids, :, KEYS, offsets] = key_scales
            cache.scales[block_ids, :, VALUES, offsets] = value_scales
        cache.keys[block_ids, :, offsets] = keys
        cache.values[block_ids, :, offsets] = values

    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, params: AttentionParams) -> Tensor:
        heads = cache.heads
        slots = batch.slots.tolist()
        queries = qkv.unflatten(1, (-1, heads.head_dim))[:, : heads.num_heads].transpose(0, 1)  # [head, row, dim]
        outputs = []
        for sequence in _sequence_spans(batch):
            seq_len = sequence.first_position + sequence.query_len
            first_block = max(0, sequence.first_position + 1 - (params.sliding_window or seq_len)) // BLOCK_SIZE
            block_table = batch.block_tables[slots[sequence.rows.start], first_block : cdiv(seq_len, BLOCK_SIZE)]
            kv_positions = torch.arange(first_block * BLOCK_SIZE, seq_len, device=qkv.device)
            keys = _gather_kv(cache, KEYS, block_table)[:, : len(kv_positions)].to(qkv.dtype)
            values = _gather_kv(cache, VALUES, block_table)[:, : len(kv_positions)].to(qkv.dtype)
            distances = batch.positions[sequence.rows, None] - kv_positions
            visible = distances < (params.sliding_window or seq_len)
            if not params.is_bidirectional:
                visible &= distances >= 0
            output = _attention(queries[:, sequence.rows], keys, values, visible, params)
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def causal_conv1d(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        outputs = []
        for sequence in _sequence_spans(batch):
            state = states[sequence.state_slot]
            earlier_inputs = state if sequence.first_position else torch.zeros_like(state)
            inputs = torch.cat([earlier_inputs, x[sequence.rows].float()])
            state.copy_(inputs[sequence.query_len :])
            windows = inputs.unfold(0, len(weight), 1)  # [row, channel, kernel_size]
            outputs.append((windows * weight.T).sum(2) + (0 if bias is None else bias))
        return torch.cat(outputs).to(self.dtype)

    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor
    ) -> Tensor:
        _, num_value_heads, key_dim, value_dim = states.shape
        key_width = params.num_key_heads * key_dim
        values_per_key = num_value_heads // params.num_key_heads
        queries, keys, values = qkv.float().split([key_width, key_width, num_value_heads * value_dim], dim=1)
        # All three become [row, value head, dim].
        queries = _l2_norm(queries.unflatten(1, (-1, key_dim)).repeat_interleave(values_per_key, 1))
        keys = _l2_norm(keys.unflatten(1, (-1, key_dim)).repeat_interleave(values_per_key, 1))
        values = values.unflatten(1, (num_value_heads, value_dim))
        b, a = gates.float().chunk(2, dim=1)
        betas = b.sigmoid()
        decays = torch.exp(-params.decay_rates * F.softplus(a + params.dt_bias))

        out = torch.empty_like(values, memory_format=torch.contiguous_format)
        for sequence in _sequence_spans(batch):
            state = states[sequence.state_slot]
            if sequence.first_position == 0:
                state.zero_()
            for row in range(sequence.rows.start, sequence.rows.stop):
                state *= decays[row, :, None, None]
                delta = (values[row, :, None] - keys[row, :, None] @ state) * betas[row, :, None, None]
                state += keys[row, :, :, None] * delta
                out[row] = (queries[row, :, None] @ state)[:, 0] * key_dim**-0.5
        return out.flatten(1).to(self.dtype)

    def selective_scan(self, batch: Batch, xbc: Tensor, dt: Tensor, params: ScanParams, states: Tensor) -> Tensor:
        _, num_heads, state_dim, head_dim = states.shape
        x, b, c = xbc.float().split([num_heads * head_dim, state_dim, state_dim], dim=1)
        x = x.unflatten(1, (num_heads, head_dim))
        steps = F.softplus(dt.float() + params.dt_bias)
        decays = torch.exp(-params.decay_rates * steps)

        out: Tensor = (x * params.skip[:, None]).contiguous()
        for sequence in _sequence_spans(batch):
            state = states[sequence.state_slot]
            if sequence.first_position == 0:
                state.zero_()
            for row in range(sequence.rows.start, sequence.rows.stop):
                state *= decays[row, :, None, None]
                state += b[row, :, None] * (steps[row, :, None] * x[row])[:, None]
                out[row] += c[row] @ state
        return out.flatten(1).to(self.dtype)

    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        token_ids = [_sample_row(row, *row_params) for row, row_params in zip(logits, params.tolist(), strict=True)]
        return torch.stack(token_ids).int()


@dataclass(slots=True)
class _SequenceSpan:
    """One sequence's part of a batch."""

    rows: slice
    query_len: int
    first_position: int
    state_slot: int


def _sequence_spans(batch: Batch) -> Iterator[_SequenceSpan]:
    positions = batch.positions.tolist()
    state_slots = batch.state_slots.tolist()
    for start, end in itertools.pairwise(batch.query_start_loc.tolist()):
        yield _SequenceSpan(slice(start, end), end - start, positions[start], state_slots[start])


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _norm_and_rope(x: Tensor, positions: Tensor, params: RopeParams, norm_weight: Tensor | None) -> Tensor:
    """Takes [row, head, dim], and gives the same in fp32."""
    x = x.float()
    if norm_weight is not None:
        x = _rms_norm(x, norm_weight, params.epsilon)
    if params.cos_sin_cache is None:
        return x
    cos, sin = params.cos_sin_cache[positions, None].chunk(2, dim=2)
    half = cos.shape[2]
    x1, x2, unrotated = x.tensor_split([half, 2 * half], dim=2)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unrotated], dim=2)


def _quantize_kv(x: Tensor, code_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The 8-bit codes of [row, head, dim], and a scale for every row and head."""
    is_int8 = code_dtype == torch.int8
    scales = (x.abs().amax(2) / KV_CACHE_MAX["int8" if is_int8 else "fp8"]).clamp(min=1e-20)
    x = x / scales[..., None]
    codes = x.round().to(code_dtype) if is_int8 else x.to(torch.float8_e4m3fn).view(code_dtype)
    return codes, scales


def _gather_kv(cache: KVCache, part: int, block_table: Tensor) -> Tensor:
    """The KEYS or the VALUES of these blocks, as [kv head, position, dim]."""
    x = (cache.keys if part == KEYS else cache.values)[block_table]
    if cache.scales is not None:
        codes = x if x.dtype == torch.int8 else x.view(torch.float8_e4m3fn)
        x = codes.float() * cache.scales[block_table, :, part, :, None]
    return x.transpose(0, 1).flatten(1, 2)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, params: AttentionParams) -> Tensor:
    """One sequence's attention. The tensors are [head, token, dim], and `visible` is [query, key]."""
    if not params.softcap and params.sinks is None:
        return F.scaled_dot_product_attention(
            queries[None], keys[None], values[None], visible, scale=params.scale, enable_gqa=True
        )[0]
    queries_per_kv = len(queries) // len(keys)
    keys = keys.repeat_interleave(queries_per_kv, 0)
    values = values.repeat_interleave(queries_per_kv, 0)
    scores = (queries @ keys.mT).float() * params.scale
    if params.softcap:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    log_sums = scores.logsumexp(2, keepdim=True)
    if params.sinks is not None:
        log_sums = torch.logaddexp(log_sums, params.sinks[:, None, None])
    return (scores - log_sums).exp().to(values.dtype) @ values


def _sample_row(logits: Tensor, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float) -> Tensor:
    if temperature == 0:
        return logits.argmax()
    weights = ((logits - logits.max()) / temperature).exp()
    if top_k:
        threshold = weights.topk(int(top_k)).values[-1]
        weights = weights * (weights >= threshold)
    if top_p < 1:
        sorted_weights = weights.sort(descending=True).values
        cumulative = sorted_weights.double().cumsum(0)
        threshold = sorted_weights[(cumulative < top_p * cumulative[-1]).sum()]
        weights = weights * (weights >= threshold)
    cumulative = (weights * (weights >= min_p)).double().cumsum(0)
    return (cumulative <= uniform * cumulative[-1]).sum().clamp(max=len(logits) - 1)
