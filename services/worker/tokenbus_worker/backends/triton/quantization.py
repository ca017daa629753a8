"""Conversions to and from 8-bit codes inside Triton kernels. On sm_80, which has no e4m3, they use the bits."""

import triton
import triton.language as tl

from tokenbus_worker.backends.interface import KV_CACHE_MAX

INT8_MAX = tl.constexpr(KV_CACHE_MAX["int8"])
FP8_MAX = tl.constexpr(KV_CACHE_MAX["fp8"])


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Shifted into the fields of an fp16, the same bits stand for 1/256 of the number, subnormal or not."""
    bits = codes.to(tl.uint16)
    fp16_bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
    return fp16_bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)  # ties go to the even code
    # The floats near 2**14 lie 2**-9 apart, as e4m3's subnormals do.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    unsigned_codes = tl.where(magnitude < 2.0**-6, subnormal, normal)
    return (unsigned_codes | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def quantize_kv(x: tl.tensor, CODE_TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes of `x`, which is [head, dim] in fp32, and their scales, [head, 1]. The type uint8 stands for e4m3."""
    CODE_MAX: tl.constexpr = INT8_MAX if tl.int8 == CODE_TYPE else FP8_MAX
    scales = tl.maximum(tl.div_rn(tl.max(tl.abs(x), 1, keep_dims=True), CODE_MAX), 1e-20)
    x = tl.div_rn(x, scales)
    # The floats near 3 * 2**22 are the integers, so adding that number rounds, and the sum's last byte is the code.
    codes = (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8) if tl.int8 == CODE_TYPE else to_e4m3(x)
    return codes, scales


@triton.jit
def widen_kv(stored: tl.tensor, DTYPE: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Keys or values as the cache holds them, in DTYPE and without their scales. Every code is exact in 16 bits."""
    if stored.dtype == tl.uint8:
        stored = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16) if HAS_FP8 else from_e4m3(stored)
    return stored.to(DTYPE)
