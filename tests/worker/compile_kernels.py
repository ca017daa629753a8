"""Compile, for a GPU that need not be there, every kernel that the triton backend launches for a model.

Run as a program, since the other tests' process has Triton's interpreter turned on.
"""

import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tokenbus_common.settings import RankSettings, WorkerSettings
from tokenbus_worker.backends.triton import TritonBackend
from tokenbus_worker.checkpoint import RandomCheckpoint
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.loader import Loader
from tokenbus_worker.models.qwen3 import Qwen3
from tokenbus_worker.ranks import Ranks
from tokenbus_worker.rehearsal import rehearsal
from tokenbus_worker.runner import Runner

POINTERS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32"}
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}  # the most for one program
capability, dtype, head_size = int(sys.argv[1]), getattr(torch, sys.argv[2]), int(sys.argv[3])


def compile_instead(kernel, *values, grid, warmup, **options):
    signature, constants, aligned = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, values, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name], aligned[index,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
            value.zero_()  # nothing runs, and what would have been written may be used as an index
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
    )
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY[capability]
    print(kernel.__name__)


device = CpuDevice(WorkerSettings(), None)
with mock.patch.dict("os.environ", TRITON_INTERPRET="1"):
    backend = TritonBackend(device, torch.float32)
backend.dtype, backend.processors, backend.shared_memory = dtype, 100, SHARED_MEMORY[capability]
sizes = {"vocab_size": 20000, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1}
family = Qwen3.model_validate({**sizes, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": head_size})
loader = Loader(RandomCheckpoint(dtype, device.place), backend, Ranks(RankSettings(), "gloo"), device.place, 64)
runner = Runner(device, loader, family.build(loader), 2)
runner.allocate(4)
with mock.patch.object(triton.JITFunction, "run", compile_instead):
    for step in rehearsal([20, 5], family.vocab_size, 4):
        runner.launch(step)
