"""The backend for GPUs: Triton kernels, and torch's matmul for dense matrices. No operation waits for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    Forward,
    KVCache,
    Matrix,
    NormParams,
    RopeParams,
    RoutingParams,
    ScanParams,
)
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.backends.triton.attention_launch import launch_paged_attention, launch_rope_and_cache
from tokenbus_worker.backends.triton.linear import grouped_linear, has_fp8_matmul, linear, logits
from tokenbus_worker.backends.triton.matmul_launch import launch_quantized_embedding
from tokenbus_worker.backends.triton.ngram import launch_ngram
from tokenbus_worker.backends.triton.packing import pack_quantized
from tokenbus_worker.backends.triton.recurrent_launch import (
    launch_causal_conv1d,
    launch_gated_delta_rule,
    launch_selective_scan,
)
from tokenbus_worker.backends.triton.rowwise_launch import (
    launch_activate,
    launch_moe_combine,
    launch_norm,
    launch_sample,
    launch_select_experts,
)
from tokenbus_worker.backends.triton.target import find_target
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight


class TritonBackend(ReferenceBackend):
    name = "triton"
    takes_empty_sequences = True

    def __init__(self, device: Device, dtype: torch.dtype, is_deterministic: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.target = find_target(device.place, dtype, is_deterministic)
        self.is_batch_invariant = is_deterministic
        self.rounds_products = has_fp8_matmul(dtype, self.target)

    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        if not isinstance(weight, QuantizedWeight):
            return super().pack_matrix(weight, bias)
        device_bias = None if bias is None else self._to_device(bias)
        return pack_quantized([weight], device_bias, self.device.place, has_fp8_matmul(self.dtype, self.target))

    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
        if not quantized:
            return super().pack_stack(weights)
        return pack_quantized(quantized, None, self.device.place, has_fp8_matmul(self.dtype, self.target))

    def embed(self, indices: Tensor, matrix: Matrix, first_index: int = 0, scale: float = 1.0) -> Tensor:
        if matrix.quant is None:
            return super().embed(indices, matrix, first_index, scale)
        return launch_quantized_embedding(indices, matrix, first_index, scale, self.dtype)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return linear(x, matrix, self.target)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return logits(x, matrix, self.target)

    def grouped_linear(self, x: Tensor, stack: Matrix, matrix_ids: Tensor) -> Tensor:
        return grouped_linear(x, stack, matrix_ids, self.target)

    def select_experts(self, logits: Tensor, params: RoutingParams) -> tuple[Tensor, Tensor]:
        return launch_select_experts(logits, params)

    def moe_combine(self, x: Tensor, topk_weights: Tensor, top_k: int) -> Tensor:
        return launch_moe_combine(x, topk_weights, top_k)

    def norm(self, residual: Tensor, update: Tensor | None, params: NormParams) -> Tensor:
        return launch_norm(residual, update, params)

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        return launch_activate(x, factor, activation)

    def rope_and_cache(self, batch: Batch, qkv: Tensor, params: RopeParams, cache: KVCache) -> None:
        launch_rope_and_cache(batch, qkv, params, cache)

    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, params: AttentionParams) -> Tensor:
        return launch_paged_attention(batch, qkv, cache, params, self.target)

    def causal_conv1d(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        return launch_causal_conv1d(batch, x, weight, bias, states)

    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor
    ) -> Tensor:
        return launch_gated_delta_rule(batch, qkv, gates, params, states, self.target)

    def selective_scan(self, batch: Batch, xbc: Tensor, dt: Tensor, params: ScanParams, states: Tensor) -> Tensor:
        return launch_selective_scan(batch, xbc, dt, params, states)

    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        return launch_sample(logits, params, self.target)

    def write_ngram_drafts(self, token_ids: Tensor, requests: Tensor, max_context_len: int, max_draft_len: int) -> None:
        launch_ngram(token_ids, requests)

    def graph_sizes(self) -> list[int]:
        return list(self.device.graph_sizes)

    def capture(self, forward: Forward) -> Forward:
        return self.device.capture(forward)
