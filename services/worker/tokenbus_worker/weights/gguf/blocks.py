"""Unpacking GGUF's quantized types. Each maps exactly onto a `QuantizedWeight`.

A row is stored as blocks of 32 or 256 weights. A type's function takes blocks as [num_blocks, block_bytes] in uint8,
and gives a weight with one row for each block.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

CHUNK_WEIGHTS = 1 << 20  # Small chunks keep the temporary tensors in the CPU's cache.


def unpack(type_name: str, rows: Tensor) -> QuantizedWeight:
    """`rows` is [out_features, row_bytes] in uint8."""
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    unpack_blocks = UNPACKERS[type_name]
    blocks = rows.reshape(-1, block_bytes)
    first = unpack_blocks(blocks[:1])
    tensors = {name: row.new_empty(len(blocks), row.shape[1]) for name, row in first.row_tensors().items()}
    blocks_per_chunk = CHUNK_WEIGHTS // block_size
    for start in range(0, len(blocks), blocks_per_chunk):
        chunk = slice(start, start + blocks_per_chunk)
        for name, values in unpack_blocks(blocks[chunk]).row_tensors().items():
            tensors[name][chunk] = values
    weight = first.with_tensors({name: values.view(len(rows), -1) for name, values in tensors.items()})
    return replace(weight, in_features=weight.qweight.shape[1])


def _weight(quant_type: QuantType, codes: Tensor, scales: Tensor, **parameters: Tensor) -> QuantizedWeight:
    return QuantizedWeight(quant_type, codes, scales, zeros=None, in_features=codes.shape[1]).with_tensors(parameters)


def _bit_fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Every byte holds several values. Each `run` bytes give their lowest fields first, then their next, and so on."""
    runs = data.contiguous().unflatten(1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1)


def _fp16(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _int8(data: Tensor) -> Tensor:
    return data.view(torch.int8)


def _five_bit_codes(low: Tensor, high: Tensor) -> Tensor:
    return _bit_fields(low, bits=4, run=16) | _bit_fields(high, bits=1, run=1) << 4


def _six_bit_scales_and_mins(data: Tensor) -> tuple[Tensor, Tensor]:
    """8 scales and 8 mins from 12 bytes. The last 4 of each have their top 2 bits above the first 4."""
    first_eight, last_nibbles = data.split([8, 4], dim=1)
    last_eight = _bit_fields(last_nibbles, bits=4, run=4) | first_eight >> 6 << 4
    first_eight = first_eight & 63
    scales = torch.cat([first_eight[:, :4], last_eight[:, :4]], dim=1)
    mins = torch.cat([first_eight[:, 4:], last_eight[:, 4:]], dim=1)
    return _int8(scales), _int8(mins)


def _q8_0(blocks: Tensor) -> QuantizedWeight:
    scale, signed_codes = blocks.split([2, 32], dim=1)
    return _weight("int8", signed_codes ^ 128, _fp16(scale))


def _q4_0(blocks: Tensor) -> QuantizedWeight:
    scale, codes = blocks.split([2, 16], dim=1)
    return _weight("int4", _bit_fields(codes, bits=4, run=16), _fp16(scale))


def _q4_1(blocks: Tensor) -> QuantizedWeight:
    scale, offset, codes = blocks.split([2, 2, 16], dim=1)
    return _weight("int4", _bit_fields(codes, bits=4, run=16), _fp16(scale), mins=-_fp16(offset))


def _q5_0(blocks: Tensor) -> QuantizedWeight:
    scale, high, low = blocks.split([2, 4, 16], dim=1)
    return _weight("int5", _five_bit_codes(low, high), _fp16(scale))


def _q5_1(blocks: Tensor) -> QuantizedWeight:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], dim=1)
    return _weight("int5", _five_bit_codes(low, high), _fp16(scale), mins=-_fp16(offset))


def _q2_k(blocks: Tensor) -> QuantizedWeight:
    multiples, packed_codes, scale, minimum = blocks.split([16, 64, 2, 2], dim=1)
    codes = _bit_fields(packed_codes, bits=2, run=32)
    scales = _int8(multiples & 15)
    mins = _int8(multiples >> 4)
    return _weight("int2", codes, scales, mins=mins, super_scales=_fp16(scale), super_mins=_fp16(minimum))


def _q3_k(blocks: Tensor) -> QuantizedWeight:
    high, low, scales_low, scales_high, scale = blocks.split([32, 64, 8, 4, 2], dim=1)
    codes = _bit_fields(low, bits=2, run=32) | _bit_fields(high, bits=1, run=32) << 2
    scales = _bit_fields(scales_low, bits=4, run=8) | _bit_fields(scales_high, bits=2, run=4) << 4
    return _weight("int3", codes, _int8(scales) - 32, super_scales=_fp16(scale))


def _q4_k(blocks: Tensor) -> QuantizedWeight:
    scale, minimum, multiples, packed_codes = blocks.split([2, 2, 12, 128], dim=1)
    codes = _bit_fields(packed_codes, bits=4, run=32)
    scales, mins = _six_bit_scales_and_mins(multiples)
    return _weight("int4", codes, scales, mins=mins, super_scales=_fp16(scale), super_mins=_fp16(minimum))


def _q5_k(blocks: Tensor) -> QuantizedWeight:
    scale, minimum, multiples, high, low = blocks.split([2, 2, 12, 32, 128], dim=1)
    codes = _bit_fields(low, bits=4, run=32) | _bit_fields(high, bits=1, run=32) << 4
    scales, mins = _six_bit_scales_and_mins(multiples)
    return _weight("int5", codes, scales, mins=mins, super_scales=_fp16(scale), super_mins=_fp16(minimum))


def _q6_k(blocks: Tensor) -> QuantizedWeight:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _bit_fields(low, bits=4, run=64) | _bit_fields(high, bits=2, run=32) << 4
    return _weight("int6", codes, _int8(scales), super_scales=_fp16(scale))


def _iq4_nl(blocks: Tensor) -> QuantizedWeight:
    return replace(_q4_0(blocks), quant_type="iq4_nl")


def _iq4_xs(blocks: Tensor) -> QuantizedWeight:
    scale, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], dim=1)
    scales = _bit_fields(scales_low, bits=4, run=1) | _bit_fields(scales_high, bits=2, run=1) << 4
    return _weight("iq4_nl", _bit_fields(codes, bits=4, run=16), _int8(scales) - 32, super_scales=_fp16(scale))


def _mxfp4(blocks: Tensor) -> QuantizedWeight:
    exponent, codes = blocks.split([1, 16], dim=1)
    return _weight("fp4", _bit_fields(codes, bits=4, run=16), exponent.view(torch.float8_e8m0fnu))


UNPACKERS: dict[str, Callable[[Tensor], QuantizedWeight]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
