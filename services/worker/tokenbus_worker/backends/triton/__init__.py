"""The backend for GPUs: Triton kernels around torch's matrix products. Its activations are contiguous."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.backends.interface import Cache, Forward, Heads, Matrix, Rotation
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.backends.triton.attention import attention_kernel, merge_kernel
from tokenbus_worker.backends.triton.rowwise import activate_kernel, norm_kernel, rotate_and_store_kernel
from tokenbus_worker.backends.triton.sample import sample_kernel
from tokenbus_worker.batch import Batch
from tokenbus_worker.devices.interface import Device

MOST_SPLITS = 32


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

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.is_cuda and self.dtype != torch.float32:  # rounded to 16 bits, the best logits would often tie
            return torch.mm(x, matrix.weight.t(), out_dtype=torch.float32)
        return super().logits(x, matrix)

    def norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        (rows, width), out = residual.shape, torch.empty_like(residual)
        lanes = _power_of_two(width)
        norm_kernel[rows,](
            residual, update, weight, out, epsilon, width, lanes, num_warps=min(16, max(1, lanes // 256))
        )
        return out

    def activate(self, x: Tensor) -> Tensor:
        rows, width, lanes = x.shape[0], x.shape[1] // 2, 1024
        out = x.new_empty(rows, width)
        activate_kernel[rows, -(-width // lanes)](x, out, width, lanes)
        return out

    def rotate_and_store(self, batch: Batch, qkv: Tensor, rotation: Rotation, cache: Cache) -> None:
        heads, together = cache.heads, 8
        rotate_and_store_kernel[batch.rows, -(-heads.queries // together) + -(-heads.kv // together)](
            qkv, cache.keys, cache.values, rotation.angles, rotation.query_scale, rotation.key_scale, rotation.epsilon,
            batch.slots, batch.positions, batch.tables, batch.tables.stride(0),
            heads.queries, heads.kv, heads.size, _power_of_two(heads.size), together, num_warps=2,
        )  # fmt: skip

    def attend(self, batch: Batch, qkv: Tensor, cache: Cache, scale: float) -> Tensor:
        heads, decoding, lanes = cache.heads, batch.rows == batch.sequences, _power_of_two(cache.heads.size)
        tiling = self.tiling(heads, decoding)
        tokens = tiling.queries // (heads.queries // heads.kv)
        tiles = batch.rows if decoding else batch.rows // tokens + batch.sequences
        splits = min(MOST_SPLITS, -(-tiling.programs * self.processors // (tiles * heads.kv)))
        out = qkv.new_empty(batch.rows, heads.queries * heads.size)
        parts = qkv.new_empty(
            batch.rows * heads.queries * splits * (lanes + 4) if splits > 1 else 4, dtype=torch.float32
        )
        attention_kernel[tiles * heads.kv, splits](
            qkv, cache.keys, cache.values, out, parts,
            batch.slots, batch.positions, batch.starts, batch.tables, batch.tables.stride(0), batch.sequences, scale,
            heads.queries, heads.kv, heads.size, lanes, tiling.queries, tiling.stride, decoding,
            num_warps=4, num_stages=tiling.stages,
        )  # fmt: skip
        if splits > 1:
            merge_kernel[batch.rows * heads.queries,](parts, out, splits, heads.size, lanes, MOST_SPLITS)
        return out

    def tiling(self, heads: Heads, decoding: bool) -> Tiling:
        """Tuned on an H100 for 16-bit heads of 128, and scaled down for wider heads and smaller chips."""
        group = _power_of_two(heads.queries // heads.kv)
        head_bytes = _power_of_two(heads.size) * self.dtype.itemsize
        stride = max(16, min(64, 16384 // head_bytes))
        stages = 3 if self.shared_memory >= 160 << 10 else 2
        if decoding:
            return Tiling(group, stride, stages, programs=2)
        queries = max(group, min(128, 32768 // head_bytes))
        return Tiling(queries, stride, stages, programs=1)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        out = logits.new_empty(rows, dtype=torch.int32)
        sample_kernel[rows,](logits, draws, out, vocabulary, min(8192, _power_of_two(vocabulary)), num_warps=16)
        return out

    def graph_sizes(self) -> list[int]:
        return list(self.device.graph_sizes)

    def capture(self, forward: Forward) -> Forward:
        return self.device.capture(forward)


def _power_of_two(least: int) -> int:
    return max(16, 1 << (least - 1).bit_length())  # tl.dot takes no side below 16
