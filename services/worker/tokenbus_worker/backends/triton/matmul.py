"""The Triton kernels that read matrices which torch cannot: coded ones, and stacks of which each row chooses one."""

import triton
import triton.language as tl

from tokenbus_worker.backends.triton.dequantize import from_e4m3


@triton.jit
def _decode(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, lines: tl.tensor, first: tl.tensor, columns: tl.tensor,
    TYPE: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[lines, DEPTH] in fp32, from the column `first` on. The lines are rows of the matrix or stack, [lines, 1]."""
    LINES: tl.constexpr = lines.shape[0]
    turns = lines * (columns // DEPTH) + first // DEPTH  # as a factor, so that the compiler sees the alignment
    if TYPE == "int4":
        pairs = tl.load(codes + turns * (DEPTH // 2) + tl.arange(0, DEPTH // 2))
        x = tl.interleave(pairs & 15, pairs >> 4)
    else:
        x = tl.load(codes + turns * DEPTH + tl.arange(0, DEPTH))
    x = tl.reshape(x, (LINES, DEPTH // GROUP, GROUP))
    groups = (turns * (DEPTH // GROUP) + tl.arange(0, DEPTH // GROUP))[:, :, None]
    x = from_e4m3(x) if TYPE == "fp8" else x.to(tl.float32) - tl.load(zeros + groups).to(tl.float32)
    return tl.reshape(x * tl.load(scales + groups).to(tl.float32), (LINES, DEPTH))


@triton.jit(do_not_specialize=["first", "outputs"])
def embed_kernel(
    indices: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sources: tl.tensor, out: tl.tensor,
    first: tl.tensor, scale: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, columns: tl.tensor, TYPE: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each index and stretch of columns."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * DEPTH
    line = (tl.load(indices + row) - first).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    ours = (line >= 0) & (line < outputs)
    x = _decode(codes, scales, zeros, tl.where(ours, line, 0), column, columns, TYPE, GROUP, DEPTH)
    at = column + tl.arange(0, DEPTH)[None, :]
    if sources is not None:
        at = tl.load(sources + at)
    tl.store(out + row * inputs + at, tl.where(ours, x * scale, 0), (at >= 0) & (at < inputs))


@triton.jit(do_not_specialize=["count"])
def order_kernel(
    choices: tl.tensor, order: tl.tensor, ends: tl.tensor, count: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort, with one program for each choice from -1 on. `ends` is where each one's rows end in `order`."""
    choice, lanes = tl.program_id(0) - 1, tl.arange(0, LANES)
    ahead = tl.zeros((LANES,), tl.int32)
    for first in range(0, count, LANES):
        ahead += (tl.load(choices + first + lanes, first + lanes < count, other=choice) < choice).to(tl.int32)
    end = tl.sum(ahead)
    for first in range(0, count, LANES):
        own = tl.load(choices + first + lanes, first + lanes < count, other=-2) == choice
        tl.store(order + end + tl.cumsum(own.to(tl.int32)) - 1, first + lanes, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ends + tl.program_id(0), end)


@triton.jit
def _locate(
    tile: tl.tensor, ends: tl.tensor, CHOICES: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's choice, its first place in the order, and the end of that choice's places. A spare tile has none."""
    lanes = tl.arange(0, triton.next_power_of_2(CHOICES))
    end = tl.load(ends + lanes, lanes < CHOICES, other=0)
    start = tl.load(ends + lanes - 1, (lanes > 0) & (lanes < CHOICES), other=0)
    tiles = (end - start + ROWS - 1) // ROWS
    within = tile - (tl.cumsum(tiles) - tiles)
    own = (within >= 0) & (within < tiles)
    choice, first = tl.sum(tl.where(own, lanes, 0)) - 1, tl.sum(tl.where(own, start + within * ROWS, 0))
    return choice, first, tl.sum(tl.where(own, end, 0))


@triton.jit(do_not_specialize=["count", "repeats"])
def product_kernel(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sources: tl.tensor, bias: tl.tensor,
    order: tl.tensor, ends: tl.tensor, out: tl.tensor, parts: tl.tensor, count: tl.tensor, repeats: tl.tensor,
    row_stride: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, columns: tl.tensor, TYPE: tl.constexpr,
    GROUP: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile of ROWS rows, LINES outputs, and split of the depth. A tile's rows share a matrix.

    The weights are the left operand, which the matrix units take from registers, and whose side must be the long one.
    """
    split, splits = tl.program_id(2), tl.num_programs(2)
    share = tl.cdiv(columns, splits * DEPTH) * DEPTH
    start = split * share
    stop = tl.minimum(start + share, columns)
    targets = tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None]
    lines = tl.minimum(targets, outputs - 1).to(tl.int64)  # the last one again, which spares the loads a mask
    if order is None:
        rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
        real = rows < count
        x += rows.to(tl.int64) * row_stride
    else:
        choice, place, end = _locate(tl.program_id(0), ends, CHOICES, ROWS)
        if place >= end:
            return
        places = place + tl.arange(0, ROWS)[None, :]
        real = places < end
        rows = tl.load(order + places, real, other=0)
        x += (rows // repeats).to(tl.int64) * row_stride
        lines += choice.to(tl.int64) * outputs
        stop = tl.where(choice < 0, 0, stop)
        if sources is not None:
            sources += choice * columns

    sums = tl.zeros((LINES, ROWS), tl.float32)
    for first in range(start, stop, DEPTH):
        at = first + tl.arange(0, DEPTH)
        if TYPE is None:
            left = tl.load(weight + lines * columns + at[None, :], (at < columns)[None, :], other=0)
        else:
            left = _decode(weight, scales, zeros, lines, first, columns, TYPE, GROUP, DEPTH)
        if sources is None:
            wanted = at < inputs
        else:
            at = tl.load(sources + at)
            wanted = at >= 0
        right = tl.load(x + at[:, None], real & wanted[:, None], other=0)
        sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + targets, (targets < outputs) & (split == 0), other=0).to(tl.float32)
    if splits == 1:
        tl.store(out + rows.to(tl.int64) * outputs + targets, sums, real & (targets < outputs))
    else:
        tl.store(parts + (rows * splits + split) * outputs + targets, sums, real & (targets < outputs))
