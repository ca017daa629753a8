"""Conversions to and from 8-bit codes inside Triton kernels. They work on the bits, since sm_80 has no e4m3."""

import triton
import triton.language as tl

from tokenbus_worker.backends.interface import KV_CACHE_MAX

INT8_PEAK, FP8_PEAK = tl.constexpr(KV_CACHE_MAX["int8"]), tl.constexpr(KV_CACHE_MAX["fp8"])


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """In fp16's places the same bits stand for 1/256 of the number, subnormal or not."""
    bits = codes.to(tl.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)  # ties go to the even code
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # floats near 2**14 lie 2**-9 apart, as these do
    return (tl.where(size < 2.0**-6, subnormal, normal) | tl.where(x < 0, 0x80, 0)).to(tl.uint8)


@triton.jit
def narrow(x: tl.tensor, TYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes of [heads, lanes] in fp32, and their scales, [heads, 1]. The type uint8 stands for e4m3."""
    peak: tl.constexpr = INT8_PEAK if tl.int8 == TYPE else FP8_PEAK
    scales = tl.maximum(tl.div_rn(tl.max(tl.abs(x), 1, keep_dims=True), peak), 1e-20)
    x = tl.div_rn(x, scales)
    # The floats near 3 * 2**22 are the integers, so a sum with it rounds, and its last byte is the code.
    codes = (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8) if tl.int8 == TYPE else _to_e4m3(x)
    return codes, scales


@triton.jit
def widen(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The inverse of `narrow`."""
    return (codes.to(tl.float32) if codes.dtype == tl.int8 else from_e4m3(codes)) * scales
