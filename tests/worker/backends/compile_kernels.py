"""Compile, for GPUs that need not be there, every kernel of the triton backend, with every option on in some variant.

Run as a program, since the other tests' process has Triton's interpreter turned on.
"""

from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.backends.interface import AttentionParams, DeltaNetParams, HeadConfig, NormParams, RopeParams
from tokenbus_worker.backends.triton import TritonBackend
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.weights.quantization.weight import QuantizedWeight

TYPES = {
    torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int32: "i32", torch.int8: "i8",
    torch.uint8: "u8",
}  # fmt: skip
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}  # the most for one program, on the smallest chip that runs such code


def compiler(capability):
    def compile_instead(kernel, *values, grid, warmup, **options):
        signature, constants, aligned = {}, {}, {}
        for index, (parameter, value) in enumerate(zip(kernel.params, values, strict=True)):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[parameter.name], aligned[index,] = f"*{TYPES[value.dtype]}", [["tt.divisibility", 16]]
            else:
                signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
                if isinstance(value, int) and value % 16 == 0 and not parameter.do_not_specialize:
                    aligned[index,] = [["tt.divisibility", 16]]
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
        )
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY[capability]
        print(f"{capability}:{kernel.__name__}")

    return compile_instead


class Calls:
    """The backend's operations, on tensors of the right shapes."""

    def __init__(self, capability, dtype):
        with mock.patch.dict("os.environ", TRITON_INTERPRET="1"):
            self.backend = backend = TritonBackend(CpuDevice(WorkerSettings(), None), torch.float32)
        backend.dtype, backend.processors, backend.shared_memory = dtype, 100, SHARED_MEMORY[capability]

    def rows(self, count, width):
        return torch.zeros(count, width, dtype=self.backend.dtype)

    def batch(self, rows):
        zero, memory = np.zeros(1, int), torch.zeros(1, 64, dtype=torch.int32)
        return Batch.from_packed(
            torch.from_numpy(pack_batch(zero, zero, zero + rows, zero, zero)), rows, 1, memory, memory
        )

    def attention(self, rows, size, rotated, kv_type, focus):
        batch, qkv, norm = self.batch(rows), self.rows(rows, 12 * size), torch.ones(size)
        cache = self.backend.allocate_kv_cache(1, HeadConfig(8, 2, size), kv_type)
        rotation = RopeParams(torch.zeros(1, rotated), norm, norm, 1e-6) if rotated else RopeParams()
        self.backend.rope_and_cache(batch, qkv, rotation, cache)
        self.backend.paged_attention(batch, qkv, cache, focus)

    def products(self, rows, weight, stacked):
        backend, indices = self.backend, torch.zeros(rows, dtype=torch.int32)
        if stacked:
            backend.grouped_linear(self.rows(rows, 512), backend.pack_stack([weight] * 2), indices)
        else:
            backend.linear(self.rows(rows, 512), backend.pack_matrix(weight, torch.zeros(64)))
            backend.embed(indices, backend.pack_matrix(weight, None))

    def others(self, rows, activation, biased):
        backend, batch, x, ones = self.backend, self.batch(rows), self.rows(rows, 384), torch.ones(384)
        backend.norm(x, x, NormParams(ones, 1e-6, ones if biased else None))
        backend.activate(x, None if biased else x, activation)
        backend.moe_combine(x, backend.topk_softmax(x, 1, biased)[1], 1)
        backend.causal_conv1d(batch, x, torch.ones(4, 384), ones if biased else None, torch.zeros(1, 3, 384))
        backend.gated_delta_rule(
            batch, x, self.rows(rows, 2), DeltaNetParams(1, ones, ones), torch.zeros(1, 1, 128, 128)
        )
        backend.sample(x.float(), torch.zeros(rows, 5))


def coded(kind, group_size, shuffled):
    scales = torch.ones(64, 512 // group_size, dtype=torch.float32 if kind == "fp8" else torch.float16)
    codes, sources = torch.zeros(64, 512, dtype=torch.uint8), torch.arange(512, dtype=torch.int32)
    return QuantizedWeight(kind, codes, scales, None if kind == "fp8" else scales, 512, sources if shuffled else None)


def for_sm_80():
    calls = Calls(80, torch.float16)
    calls.attention(1, 80, 20, "fp8", AttentionParams(1.0, 100))
    calls.attention(2, 16, 16, "auto", AttentionParams(1.0, 100, 30.0))
    calls.products(1, coded("fp8", 128, True), stacked=False)
    calls.products(1, torch.zeros(16, 512), stacked=True)
    calls.others(1, "gelu", biased=True)


def for_sm_90():
    calls = Calls(90, torch.bfloat16)
    calls.attention(2, 128, 128, "auto", AttentionParams(1.0))
    calls.attention(1, 256, 0, "int8", AttentionParams(1.0))
    calls.products(64, coded("int4", 32, False), stacked=False)
    calls.products(1, coded("int8", 128, True), stacked=True)
    calls.others(2, "silu", biased=False)


if __name__ == "__main__":
    for capability, run in ((80, for_sm_80), (90, for_sm_90)):
        with mock.patch.object(triton.JITFunction, "run", compiler(capability)):
            run()
