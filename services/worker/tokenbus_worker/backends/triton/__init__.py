"""The backend for GPUs: Triton kernels, and torch's matmul for dense matrices. No operation waits for the device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    Forward,
    KVCache,
    Matrix,
    NormParams,
    QuantParams,
    RopeParams,
    RoutingParams,
    ScanParams,
)
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.backends.triton.attention_launch import launch_latent_attention, launch_paged_attention
from tokenbus_worker.backends.triton.matmul import matmul_kernel, quantized_embedding_kernel, sort_rows_kernel
from tokenbus_worker.backends.triton.packing import QUANTIZED_BLOCK_K, pack_quantized
from tokenbus_worker.backends.triton.recurrent import (
    causal_conv1d_kernel,
    gated_delta_rule_kernel,
    selective_scan_kernel,
)
from tokenbus_worker.backends.triton.rope import rope_and_cache_kernel
from tokenbus_worker.backends.triton.rowwise import (
    activation_kernel,
    norm_kernel,
    select_experts_kernel,
    sum_rows_kernel,
)
from tokenbus_worker.backends.triton.sample import sample_kernel
from tokenbus_worker.backends.triton.tiling import block_for, count_k_splits
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.weights.quantization.weight import CODE_BITS, QuantizedWeight, Weight


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        if device.place.type != "cpu":
            properties = triton.runtime.driver.active.utils.get_device_properties(device.place.index)
            self.num_sms = properties["multiprocessor_count"]
            self.shared_memory_bytes = properties["max_shared_mem"]
        elif not triton.knobs.runtime.interpret:
            raise FatalError("the triton backend needs a GPU or, for tests on a CPU, TRITON_INTERPRET=1")
        elif dtype == torch.bfloat16:
            raise FatalError("Triton's interpreter multiplies bfloat16 wrongly; choose --dtype float16 or float32")
        else:
            self.num_sms = 2
            self.shared_memory_bytes = 256 << 10

    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        if not isinstance(weight, QuantizedWeight):
            return super().pack_matrix(weight, bias)
        return pack_quantized([weight], None if bias is None else self._to_device(bias), self.device.place)

    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
        if not quantized:
            return super().pack_stack(weights)
        return pack_quantized(quantized, None, self.device.place)

    def embed(self, indices: Tensor, matrix: Matrix, first_index: int = 0, scale: float = 1.0) -> Tensor:
        quant = matrix.quant
        if quant is None:
            return super().embed(indices, matrix, first_index, scale)
        num_rows = indices.shape[0]
        out = indices.new_empty(num_rows, matrix.in_features, dtype=self.dtype)
        quantized_embedding_kernel[num_rows, quant.num_columns // QUANTIZED_BLOCK_K](
            indices_ptr=indices,
            codes_ptr=matrix.weight,
            input_perm_ptr=quant.input_perm,
            out_ptr=out,
            first_index=first_index,
            scale=float(scale),
            out_features=matrix.out_features,
            in_features=matrix.in_features,
            num_columns=quant.num_columns,
            **_quant_arguments(quant),
            BLOCK_K=QUANTIZED_BLOCK_K,
            num_warps=1,
        )
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._matmul(x, matrix, None, self.dtype) if matrix.quant else super().linear(x, matrix)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.quant:
            return self._matmul(x, matrix, None, torch.float32)
        if x.is_cuda and self.dtype != torch.float32:  # rounded to 16 bits, the best logits would often tie
            out = torch.mm(x, matrix.weight.t(), out_dtype=torch.float32)
            return out if matrix.bias is None else out.add_(matrix.bias)
        return super().logits(x, matrix)

    def grouped_linear(self, x: Tensor, stack: Matrix, matrix_ids: Tensor) -> Tensor:
        return self._matmul(x, stack, matrix_ids, self.dtype)

    def _matmul(self, x: Tensor, matrix: Matrix, matrix_ids: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        quant = matrix.quant
        num_rows = x.shape[0] if matrix_ids is None else matrix_ids.shape[0]
        num_matrices = matrix.weight.shape[0]
        num_columns = quant.num_columns if quant else matrix.in_features
        input_perm = quant.input_perm if quant else None
        if input_perm is not None and matrix_ids is None:
            # The inputs are permuted once, and not in every program. The index -1 selects the appended zero.
            x = F.pad(x, (0, 1)).index_select(1, input_perm[0] % (matrix.in_features + 1))
            input_perm = None

        is_16_bit = self.dtype.itemsize == 2
        large_tile_fits_registers = is_16_bit and input_perm is None
        block_m = 64 if large_tile_fits_registers and num_rows > 16 * num_matrices else 16
        block_n = min(64, block_for(matrix.out_features))
        block_k = QUANTIZED_BLOCK_K if quant else min(256 // self.dtype.itemsize, block_for(matrix.in_features))
        num_m_tiles = cdiv(num_rows, block_m)
        num_n_tiles = cdiv(matrix.out_features, block_n)
        sorted_rows = None
        bucket_ends = None
        if matrix_ids is not None:
            sorted_rows, bucket_ends = _sort_rows(matrix_ids, num_buckets=num_matrices + 1)
            num_m_tiles = min(num_rows, num_m_tiles + num_matrices)  # every bucket but one may add a partial tile
        num_splits = count_k_splits(num_columns, block_k, num_m_tiles * num_n_tiles, self.num_sms)

        out = x.new_empty(num_rows, matrix.out_features, dtype=out_dtype)
        num_partial_rows = num_rows * num_splits if num_splits > 1 else 1
        partials = x.new_empty(num_partial_rows, matrix.out_features, dtype=torch.float32)
        matmul_kernel[num_m_tiles, num_n_tiles, num_splits](
            x_ptr=x,
            weight_ptr=matrix.weight,
            input_perm_ptr=input_perm,
            bias_ptr=matrix.bias,
            sorted_rows_ptr=sorted_rows,
            bucket_ends_ptr=bucket_ends,
            out_ptr=out,
            partials_ptr=partials,
            num_rows=num_rows,
            rows_per_input=num_rows // x.shape[0],
            x_stride=x.stride(0),
            out_features=matrix.out_features,
            in_features=x.shape[1],
            num_columns=num_columns,
            **_quant_arguments(quant),
            NUM_BUCKETS=num_matrices + 1,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            num_stages=3 if is_16_bit else 2,
        )
        return _sum_rows(partials, None, num_splits, out) if num_splits > 1 else out

    def select_experts(self, logits: Tensor, params: RoutingParams) -> tuple[Tensor, Tensor]:
        top_k = params.top_k
        num_rows, num_experts = logits.shape
        topk_ids = logits.new_empty(num_rows * top_k, dtype=torch.int32)
        topk_weights = logits.new_empty(num_rows * top_k, dtype=torch.float32)
        select_experts_kernel[num_rows,](
            logits_ptr=logits,
            selection_bias_ptr=params.selection_bias,
            expert_scales_ptr=params.expert_scales,
            topk_ids_ptr=topk_ids,
            topk_weights_ptr=topk_weights,
            LOGITS_STRIDE=logits.stride(0),
            NUM_EXPERTS=num_experts,
            BLOCK_E=block_for(num_experts),
            TOP_K=top_k,
            RENORMALIZE=params.renormalize,
            SCORING=params.scoring,
            NUM_GROUPS=params.num_groups,
            TOP_K_GROUPS=params.top_k_groups,
            num_warps=1,
        )
        return topk_ids, topk_weights

    def moe_combine(self, x: Tensor, topk_weights: Tensor, top_k: int) -> Tensor:
        num_rows, width = x.shape
        return _sum_rows(x, topk_weights, top_k, out=x.new_empty(num_rows // top_k, width))

    def norm(self, residual: Tensor, update: Tensor | None, params: NormParams) -> Tensor:
        num_rows, width = residual.shape
        out = residual.new_empty(num_rows, width)
        block_n = block_for(width)
        norm_kernel[num_rows,](
            residual_ptr=residual,
            update_ptr=update,
            weight_ptr=params.weight,
            bias_ptr=params.bias,
            out_ptr=out,
            epsilon=params.epsilon,
            RESIDUAL_STRIDE=residual.stride(0),
            UPDATE_STRIDE=0 if update is None else update.stride(0),
            WIDTH=width,
            BLOCK_N=block_n,
            num_warps=min(16, max(1, block_n // 256)),
        )
        return out

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        num_rows, width = x.shape
        out = x.new_empty(num_rows, width)
        block_n = 1024
        activation_kernel[num_rows, cdiv(width, block_n)](
            x_ptr=x,
            factor_ptr=factor,
            out_ptr=out,
            ACTIVATION=activation,
            X_STRIDE=x.stride(0),
            FACTOR_STRIDE=0 if factor is None else factor.stride(0),
            WIDTH=width,
            BLOCK_N=block_n,
        )
        return out

    def rope_and_cache(self, batch: Batch, qkv: Tensor, params: RopeParams, cache: KVCache) -> None:
        heads = cache.heads
        block_h = 8 if heads.head_dim <= 256 else 2
        num_head_tiles = cdiv(heads.num_heads, block_h)
        if qkv.shape[1] > heads.q_size:
            num_head_tiles += cdiv(heads.num_kv_heads, block_h)
        rope_and_cache_kernel[batch.num_tokens, num_head_tiles](
            qkv_ptr=qkv,
            k_cache_ptr=cache.keys,
            v_cache_ptr=cache.values,
            kv_scales_ptr=cache.scales,
            cos_sin_ptr=params.cos_sin_cache,
            q_norm_ptr=params.q_norm_weight,
            k_norm_ptr=params.k_norm_weight,
            v_norm_ptr=params.v_norm_weight,
            epsilon=params.epsilon,
            q_scales_ptr=params.q_scales,
            slots_ptr=batch.slots,
            positions_ptr=batch.positions,
            block_tables_ptr=batch.block_tables,
            block_table_stride=batch.block_tables.stride(0),
            QKV_STRIDE=qkv.stride(0),
            NUM_HEADS=heads.num_heads,
            NUM_KV_HEADS=heads.num_kv_heads,
            HEAD_DIM=heads.head_dim,
            ROTARY_DIM=0 if params.cos_sin_cache is None else params.cos_sin_cache.shape[1],
            BLOCK_D=block_for(heads.head_dim),
            BLOCK_H=block_h,
            IS_LATENT=heads.is_latent,
            num_warps=2,
        )

    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, params: AttentionParams) -> Tensor:
        if cache.heads.is_latent:
            return launch_latent_attention(batch, qkv, cache, params.scale, self.num_sms)
        return launch_paged_attention(batch, qkv, cache, params, self.num_sms, self.shared_memory_bytes)

    def causal_conv1d(self, batch: Batch, x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        kernel_size, num_channels = weight.shape
        out = x.new_empty(x.shape)
        is_decode = batch.num_tokens == batch.num_seqs
        block_m = max(4 if is_decode else 32, triton.next_power_of_2(kernel_size))
        block_n = 256 if is_decode else 64
        causal_conv1d_kernel[batch.num_seqs, cdiv(num_channels, block_n)](
            x_ptr=x,
            weight_ptr=weight,
            bias_ptr=bias,
            states_ptr=states,
            out_ptr=out,
            positions_ptr=batch.positions,
            state_slots_ptr=batch.state_slots,
            query_start_loc_ptr=batch.query_start_loc,
            X_STRIDE=x.stride(0),
            NUM_CHANNELS=num_channels,
            KERNEL_SIZE=kernel_size,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )
        return out

    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, params: DeltaNetParams, states: Tensor
    ) -> Tensor:
        _, num_v_heads, k_dim, v_dim = states.shape
        out = qkv.new_empty(batch.num_tokens, num_v_heads * v_dim)
        block_v = 16
        gated_delta_rule_kernel[batch.num_seqs, num_v_heads, cdiv(v_dim, block_v)](
            qkv_ptr=qkv,
            gates_ptr=gates,
            decay_rates_ptr=params.decay_rates,
            dt_bias_ptr=params.dt_bias,
            states_ptr=states,
            out_ptr=out,
            positions_ptr=batch.positions,
            state_slots_ptr=batch.state_slots,
            query_start_loc_ptr=batch.query_start_loc,
            QKV_STRIDE=qkv.stride(0),
            GATES_STRIDE=gates.stride(0),
            NUM_K_HEADS=params.num_key_heads,
            NUM_V_HEADS=num_v_heads,
            K_DIM=k_dim,
            V_DIM=v_dim,
            BLOCK_K=block_for(k_dim),
            BLOCK_V=block_v,
            num_warps=1,  # so that the sums need no barrier
        )
        return out

    def selective_scan(self, batch: Batch, xbc: Tensor, dt: Tensor, params: ScanParams, states: Tensor) -> Tensor:
        _, num_heads, state_dim, head_dim = states.shape
        out = xbc.new_empty(batch.num_tokens, num_heads * head_dim)
        block_d = 16
        selective_scan_kernel[batch.num_seqs, num_heads, cdiv(head_dim, block_d)](
            xbc_ptr=xbc,
            dt_ptr=dt,
            decay_rates_ptr=params.decay_rates,
            dt_bias_ptr=params.dt_bias,
            skip_ptr=params.skip,
            states_ptr=states,
            out_ptr=out,
            positions_ptr=batch.positions,
            state_slots_ptr=batch.state_slots,
            query_start_loc_ptr=batch.query_start_loc,
            XBC_STRIDE=xbc.stride(0),
            DT_STRIDE=dt.stride(0),
            NUM_HEADS=num_heads,
            STATE_DIM=state_dim,
            HEAD_DIM=head_dim,
            BLOCK_S=block_for(state_dim),
            BLOCK_D=block_d,
            num_warps=1,  # so that the sums need no barrier
        )
        return out

    def sample(self, logits: Tensor, params: Tensor) -> Tensor:
        num_rows, vocab_size = logits.shape
        out = logits.new_empty(num_rows, dtype=torch.int32)
        block_v = min(8192, block_for(vocab_size))
        sample_kernel[num_rows,](logits.contiguous(), params, out, VOCAB_SIZE=vocab_size, BLOCK_V=block_v, num_warps=16)
        return out

    def graph_sizes(self) -> list[int]:
        return list(self.device.graph_sizes)

    def capture(self, forward: Forward) -> Forward:
        return self.device.capture(forward)


def _quant_arguments(quant: QuantParams | None) -> dict[str, object]:
    """What a kernel passes on to `dequantize_tile`."""
    return {
        "scales_ptr": quant and quant.scales,
        "zeros_ptr": quant and quant.zeros,
        "mins_ptr": quant and quant.mins,
        "super_scales_ptr": quant and quant.super_scales,
        "super_mins_ptr": quant and quant.super_mins,
        "QUANT_TYPE": quant and quant.quant_type,
        "CODE_BITS": quant and CODE_BITS[quant.quant_type],
        "GROUP_SIZE": quant and quant.group_size,
    }


def _sort_rows(matrix_ids: Tensor, num_buckets: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of their matrix ids, and where the rows of each id end, from the id -1 on."""
    sorted_rows = torch.empty_like(matrix_ids)
    bucket_ends = matrix_ids.new_empty(num_buckets)
    sort_rows_kernel[num_buckets,](matrix_ids, sorted_rows, bucket_ends, num_rows=matrix_ids.shape[0], BLOCK_M=1024)
    return sorted_rows, bucket_ends


def _sum_rows(x: Tensor, weights: Tensor | None, num_terms: int, out: Tensor) -> Tensor:
    num_rows, width = out.shape
    block_n = 256
    sum_rows_kernel[num_rows, cdiv(width, block_n)](
        x, weights, out, num_terms, x_stride=x.stride(0), width=width, BLOCK_M=block_for(num_terms), BLOCK_N=block_n
    )
    return out
