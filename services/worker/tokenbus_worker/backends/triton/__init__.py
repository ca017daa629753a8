"""The backend for GPUs: Triton kernels, and torch's products of plain matrices. No operation waits for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.interface import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    Forward,
    HeadConfig,
    KVCache,
    Matrix,
    NormParams,
    RopeParams,
)
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.backends.triton.attention import attention_kernel, merge_kernel
from tokenbus_worker.backends.triton.matmul import embed_kernel, order_kernel, product_kernel
from tokenbus_worker.backends.triton.matrices import DEPTH, lay_out
from tokenbus_worker.backends.triton.recurrent import convolve_kernel, recur_kernel
from tokenbus_worker.backends.triton.rope import rotate_and_store_kernel
from tokenbus_worker.backends.triton.rowwise import activate_kernel, blend_kernel, norm_kernel, route_kernel
from tokenbus_worker.backends.triton.sample import sample_kernel
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, Weight

MOST_SPLITS = 32  # of a context
MOST_PARTS = 16  # of a product's depth


@dataclass(frozen=True)
class Tiling:
    queries: int
    stride: int  # positions in one turn of the loop
    stages: int
    programs: int  # contexts are split until each multiprocessor has this many


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        if device.place.type != "cpu":
            chip = triton.runtime.driver.active.utils.get_device_properties(device.place.index)
            self.processors, self.shared_memory = chip["multiprocessor_count"], chip["max_shared_mem"]
        elif not triton.knobs.runtime.interpret:
            raise FatalError("the triton backend needs a GPU or, for tests on a CPU, TRITON_INTERPRET=1")
        elif dtype == torch.bfloat16:
            raise FatalError("Triton's interpreter multiplies bfloat16 wrongly; choose --dtype float16 or float32")
        else:
            self.processors, self.shared_memory = 2, 1 << 18

    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        if isinstance(weight, QuantizedWeight):
            return lay_out([weight], None if bias is None else self._place(bias), self.device.place)
        return super().pack_matrix(weight, bias)

    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        coded = [each for each in weights if isinstance(each, QuantizedWeight)]
        return lay_out(coded, None, self.device.place) if coded else super().pack_stack(weights)

    def embed(self, indices: Tensor, matrix: Matrix, first: int = 0, scale: float = 1.0) -> Tensor:
        if (coding := matrix.quant) is None:
            return super().embed(indices, matrix, first, scale)
        out = indices.new_empty(len(indices), matrix.in_features, dtype=self.dtype)
        embed_kernel[len(indices), coding.columns // DEPTH](
            indices, matrix.weight, coding.scales, coding.zeros, coding.input_perm, out, first, float(scale),
            matrix.out_features, matrix.in_features, coding.columns, coding.type, coding.group_size, DEPTH, num_warps=1,
        )  # fmt: skip
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, None, self.dtype) if matrix.quant else super().linear(x, matrix)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.quant:
            return self._multiply(x, matrix, None, torch.float32)
        if x.is_cuda and self.dtype != torch.float32:  # rounded to 16 bits, the best logits would often tie
            out = torch.mm(x, matrix.weight.t(), out_dtype=torch.float32)
            return out if matrix.bias is None else out.add_(matrix.bias)
        return super().logits(x, matrix)

    def grouped_linear(self, x: Tensor, stack: Matrix, choices: Tensor) -> Tensor:
        return self._multiply(x, stack, choices, self.dtype)

    def _multiply(self, x: Tensor, matrix: Matrix, choices: Tensor | None, dtype: torch.dtype) -> Tensor:
        count, matrices = len(x if choices is None else choices), len(matrix.weight)
        if coding := matrix.quant:
            columns, depth, sources = coding.columns, DEPTH, coding.input_perm
        else:
            columns, depth, sources = (
                matrix.in_features,
                min(256 // self.dtype.itemsize, _power_of_two(matrix.in_features)),
                None,
            )
        roomy = self.dtype.itemsize == 2 and (sources is None or choices is None)  # else 64 rows spill registers
        rows, lines = 64 if roomy and count > 16 * matrices else 16, min(64, _power_of_two(matrix.out_features))
        tiles, order, ends = -(-count // rows), None, None
        if choices is not None:
            order, ends = torch.empty_like(choices), choices.new_empty(matrices + 1)
            order_kernel[matrices + 1,](choices, order, ends, count, 1024)
            tiles = min(count, tiles + matrices)  # every choice but one may add a tile that is not full
        elif sources is not None:  # once, rather than in every program. The source -1 finds the added zero.
            x, sources = F.pad(x, (0, 1)).index_select(1, sources[0] % (matrix.in_features + 1)), None
        grid = tiles, -(-matrix.out_features // lines)
        splits = max(1, min(MOST_PARTS, columns // (2 * depth), 4 * self.processors // math.prod(grid)))
        out = x.new_empty(count, matrix.out_features, dtype=dtype)
        parts = x.new_empty(count * splits if splits > 1 else 1, matrix.out_features, dtype=torch.float32)
        product_kernel[*grid, splits](
            x, matrix.weight, coding and coding.scales, coding and coding.zeros, sources, matrix.bias, order, ends,
            out, parts, count, count // len(x), x.stride(0), matrix.out_features, x.shape[1], columns,
            coding and coding.type, coding and coding.group_size, matrices + 1, rows, lines, depth,
            num_stages=3 if self.dtype.itemsize == 2 else 2,
        )  # fmt: skip
        return _blend(parts, None, splits, out) if splits > 1 else out

    def topk_softmax(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        choices, weights = (logits.new_empty(rows * count, dtype=each) for each in (torch.int32, torch.float32))
        route_kernel[rows,](
            logits, choices, weights, logits.stride(0), experts, _power_of_two(experts), count, normalize, num_warps=1
        )
        return choices, weights

    def moe_combine(self, x: Tensor, weights: Tensor, count: int) -> Tensor:
        return _blend(x, weights, count, x.new_empty(len(x) // count, x.shape[1]))

    def norm(self, residual: Tensor, update: Tensor | None, scale: NormParams) -> Tensor:
        (rows, width), out = residual.shape, residual.new_empty(residual.shape)
        lanes = _power_of_two(width)
        norm_kernel[rows,](
            residual, update, scale.weight, scale.bias, out, scale.epsilon, residual.stride(0), _row_stride(update),
            width, lanes, num_warps=min(16, max(1, lanes // 256)),
        )  # fmt: skip
        return out

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        (rows, width), out, lanes = x.shape, x.new_empty(x.shape), 1024
        activate_kernel[rows, -(-width // lanes)](
            x, factor, out, activation, x.stride(0), _row_stride(factor), width, lanes
        )
        return out

    def rope_and_cache(self, batch: Batch, qkv: Tensor, rotation: RopeParams, cache: KVCache) -> None:
        heads, together, rotated = (
            cache.heads,
            8,
            0 if rotation.cos_sin_cache is None else rotation.cos_sin_cache.shape[1],
        )
        rotate_and_store_kernel[batch.num_tokens, -(-heads.num_heads // together) + -(-heads.num_kv_heads // together)](
            qkv, cache.keys, cache.values, cache.scales,
            rotation.cos_sin_cache, rotation.q_norm_weight, rotation.k_norm_weight, rotation.epsilon,
            batch.slots, batch.positions, batch.block_tables, batch.block_tables.stride(0), qkv.stride(0),
            heads.num_heads, heads.num_kv_heads, heads.head_dim, rotated, _power_of_two(heads.head_dim),
            together, num_warps=2,
        )  # fmt: skip

    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, focus: AttentionParams) -> Tensor:
        heads, decoding, lanes = cache.heads, batch.num_tokens == batch.num_seqs, _power_of_two(cache.heads.head_dim)
        tiling = self.tiling(heads, decoding)
        tokens = tiling.queries // (heads.num_heads // heads.num_kv_heads)
        tiles = batch.num_tokens if decoding else batch.num_tokens // tokens + batch.num_seqs
        splits = min(MOST_SPLITS, -(-tiling.programs * self.processors // (tiles * heads.num_kv_heads)))
        out = qkv.new_empty(batch.num_tokens, heads.num_heads * heads.head_dim)
        parts = qkv.new_empty(
            batch.num_tokens * heads.num_heads * splits * (lanes + 4) if splits > 1 else 4, dtype=torch.float32
        )
        scale, squeeze = (focus.softcap, focus.scale / focus.softcap) if focus.softcap else (focus.scale, None)
        attention_kernel[tiles * heads.num_kv_heads, splits](
            qkv, cache.keys, cache.values, cache.scales, out, parts,
            batch.slots, batch.positions, batch.query_start_loc, batch.block_tables, batch.block_tables.stride(0),
            batch.num_seqs,
            float(scale), qkv.stride(0) - (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim,
            heads.num_heads, heads.num_kv_heads,
            heads.head_dim, lanes, tiling.queries, tiling.stride, focus.sliding_window or None, squeeze, decoding,
            num_warps=4, num_stages=tiling.stages,
        )  # fmt: skip
        if splits > 1:
            merge_kernel[batch.num_tokens * heads.num_heads,](parts, out, splits, heads.head_dim, lanes, MOST_SPLITS)
        return out

    def tiling(self, heads: HeadConfig, decoding: bool) -> Tiling:
        """Tuned on an H100 for 16-bit heads of 128, and scaled down for wider heads and smaller chips."""
        group = _power_of_two(heads.num_heads // heads.num_kv_heads)
        head_bytes = _power_of_two(heads.head_dim) * self.dtype.itemsize
        stride = max(16, min(64, 16384 // head_bytes))
        stages = 3 if self.shared_memory >= 160 << 10 else 2
        if decoding:
            return Tiling(group, stride, stages, programs=2)
        queries = max(group, min(128, 32768 // head_bytes))
        return Tiling(queries, stride, stages, programs=1)

    def causal_conv1d(self, batch: Batch, x: Tensor, taps: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        (length, channels), out = taps.shape, x.new_empty(x.shape)
        rows, lanes = (4, 256) if batch.num_tokens == batch.num_seqs else (32, 64)
        convolve_kernel[batch.num_seqs, -(-channels // lanes)](
            x, taps, bias, states, out, batch.positions, batch.state_slots, batch.query_start_loc,
            x.stride(0), channels, length, max(rows, triton.next_power_of_2(length)), lanes,
        )  # fmt: skip
        return out

    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, delta: DeltaNetParams, states: Tensor
    ) -> Tensor:
        (_, heads, key_size, value_size), lanes = states.shape, 16
        out = qkv.new_empty(batch.num_tokens, heads * value_size)
        recur_kernel[batch.num_seqs, heads, -(-value_size // lanes)](
            qkv, gates, delta.decay_rates, delta.dt_bias, states, out, batch.positions, batch.state_slots,
            batch.query_start_loc,
            qkv.stride(0), gates.stride(0), delta.num_key_heads, heads, key_size, value_size,
            _power_of_two(key_size), lanes, num_warps=1,  # so that the sums need no barrier
        )  # fmt: skip
        return out

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        out = logits.new_empty(rows, dtype=torch.int32)
        lanes = min(8192, _power_of_two(vocabulary))
        sample_kernel[rows,](logits.contiguous(), draws, out, vocabulary, lanes, num_warps=16)
        return out

    def graph_sizes(self) -> list[int]:
        return list(self.device.graph_sizes)

    def capture(self, forward: Forward) -> Forward:
        return self.device.capture(forward)


def _blend(x: Tensor, weights: Tensor | None, count: int, out: Tensor) -> Tensor:
    (rows, width), lanes = out.shape, 256
    blend_kernel[rows, -(-width // lanes)](x, weights, out, count, x.stride(0), width, _power_of_two(count), lanes)
    return out


def _row_stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


def _power_of_two(least: int) -> int:
    return max(16, 1 << (least - 1).bit_length())  # tl.dot takes no side below 16
