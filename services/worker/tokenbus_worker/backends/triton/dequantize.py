"""Turning a tile of a quantized matrix, in the layout of `packing`, into floats inside a Triton kernel."""

import struct

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.quantization import from_e4m3
from tokenbus_worker.weights.quantization.weight import CODEBOOKS, SUPER_BLOCK_SIZE, QuantType


def _codebook_words(quant_type: QuantType) -> tuple[int, ...]:
    """The 16 values as the signed bytes of four int32. A lookup then needs no memory."""
    return struct.unpack("<4i", struct.pack("16b", *(int(value) for value in CODEBOOKS[quant_type])))


IQ4_NL_WORDS = tl.constexpr(_codebook_words("iq4_nl"))
SUPER_BLOCK = tl.constexpr(SUPER_BLOCK_SIZE)


@triton.jit
def _load_plane(plane_ptrs: tl.tensor, BITS: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    """[BLOCK_N, BLOCK_K], from where each row's plane begins."""
    fields = tl.load(plane_ptrs + tl.arange(0, BLOCK_K * BITS // 8))
    if BITS <= 4:
        fields = tl.interleave(fields & 15, fields >> 4)
    if BITS <= 2:
        fields = tl.interleave(fields & 3, fields >> 2)
    if BITS == 1:
        fields = tl.interleave(fields & 1, fields >> 1)
    return fields


@triton.jit
def _load_codes(tile_ptrs: tl.tensor, CODE_BITS: tl.constexpr, BLOCK_K: tl.constexpr) -> tl.tensor:
    LOW_BITS: tl.constexpr = 8 if CODE_BITS == 8 else (4 if CODE_BITS >= 4 else 2)
    codes = _load_plane(tile_ptrs, LOW_BITS, BLOCK_K)
    if CODE_BITS > LOW_BITS:
        codes |= _load_plane(tile_ptrs + BLOCK_K * LOW_BITS // 8, CODE_BITS - LOW_BITS, BLOCK_K) << LOW_BITS
    return codes


@triton.jit
def _look_up(codes: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    indices = codes.to(tl.int32)
    words = tl.where(indices < 4, WORDS[0], WORDS[1])
    words = tl.where(indices < 8, words, tl.where(indices < 12, WORDS[2], WORDS[3]))
    return (words >> 8 * (indices & 3)).to(tl.int8).to(tl.float32)


@triton.jit
def _from_e2m1(codes: tl.tensor) -> tl.tensor:
    """Shifted into the fields of an fp32, the same bits stand for 2**-126 of the number, subnormal or not."""
    shifted_twice = codes.to(tl.uint32) * (1 << 28 | 1 << 22)  # for the sign, and for the other three bits
    return (shifted_twice & 0x81C00000).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def _from_unsigned(codes: tl.tensor) -> tl.tensor:
    """The floats from 2**23 on are the integers. A GPU's instruction that converts has a fraction of a sum's rate."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23


@triton.jit
def _load_group_parameter(
    values_ptr: tl.tensor, factors_ptr: tl.tensor, groups: tl.tensor, super_blocks: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Scales or mins, in fp32."""
    stored = tl.load(values_ptr + groups)
    if stored.dtype == tl.uint8:  # e8m0 is an fp32's exponent. Its smallest number is a subnormal in fp32.
        values = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    if factors_ptr is not None:
        values *= tl.load(factors_ptr + super_blocks).to(tl.float32)
    return values


@triton.jit
def dequantize_tile(
    codes_ptr: tl.tensor, scales_ptr: tl.tensor, zeros_ptr: tl.tensor, mins_ptr: tl.tensor,
    super_scales_ptr: tl.tensor, super_mins_ptr: tl.tensor,
    weight_rows: tl.tensor, k_start: tl.tensor, num_columns: tl.tensor,
    QUANT_TYPE: tl.constexpr, CODE_BITS: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[BLOCK_N, BLOCK_K] in fp32, from the column `k_start` on. `weight_rows` is [BLOCK_N, 1], across a whole stack.

    A GROUP_SIZE of None stands for a whole row.
    """
    BLOCK_N: tl.constexpr = weight_rows.shape[0]
    NUM_GROUPS: tl.constexpr = 1 if GROUP_SIZE is None else BLOCK_K // GROUP_SIZE
    # Every offset is a multiple of `k_tiles`, so that the compiler sees its alignment.
    k_tiles = weight_rows * (num_columns // BLOCK_K) + k_start // BLOCK_K
    codes = _load_codes(codes_ptr + k_tiles * (BLOCK_K * CODE_BITS // 8), CODE_BITS, BLOCK_K)
    codes = tl.reshape(codes, (BLOCK_N, NUM_GROUPS, BLOCK_K // NUM_GROUPS))
    groups = (weight_rows if GROUP_SIZE is None else k_tiles * NUM_GROUPS + tl.arange(0, NUM_GROUPS))[:, :, None]
    super_blocks = (weight_rows * tl.cdiv(num_columns, SUPER_BLOCK) + k_start // SUPER_BLOCK)[:, :, None]
    if QUANT_TYPE == "fp8":
        values = from_e4m3(codes) if codes.dtype == tl.uint8 else codes.to(tl.float16).to(tl.float32)
    elif QUANT_TYPE == "fp4":
        values = _from_e2m1(codes)
    elif QUANT_TYPE == "iq4_nl":
        values = _look_up(codes, IQ4_NL_WORDS)
    elif zeros_ptr is not None:
        values = _from_unsigned(codes) - tl.load(zeros_ptr + groups).to(tl.float32)
    elif mins_ptr is not None:
        values = _from_unsigned(codes)
    else:
        values = _from_unsigned(codes) - (1 << (CODE_BITS - 1))
    values *= _load_group_parameter(scales_ptr, super_scales_ptr, groups, super_blocks)
    if mins_ptr is not None:
        values -= _load_group_parameter(mins_ptr, super_mins_ptr, groups, super_blocks)
    return tl.reshape(values, (BLOCK_N, BLOCK_K))
