"""Compile every kernel of the triton backend for GPUs that need not be present, with every option on in some variant.

This is a program of its own, because the process of the other tests has Triton's interpreter turned on.
"""

from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.gguf_blocks import random_gguf_weight
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.backends.batch import Batch, pack_batch
from tokenbus_worker.backends.interface import (
    AttentionParams,
    DeltaNetParams,
    HeadConfig,
    NormParams,
    RopeParams,
    RoutingParams,
    ScanParams,
)
from tokenbus_worker.backends.triton import TritonBackend
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.weights.quantization.weight import QuantizedWeight

TRITON_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int8: "i8",
    torch.uint8: "u8",
}
# By compute capability: the most for one program, on the smallest GPU that runs such code.
SHARED_MEMORY_BYTES = {80: 99 << 10, 90: 227 << 10}
DIVISIBLE_BY_16 = [["tt.divisibility", 16]]
WARP_SIZE = 32
OUT_FEATURES = 64
IN_FEATURES = 512


def compile_instead_of_launching(capability):
    """A replacement for `JITFunction.run`, which specializes a kernel as a launch would and prints its name."""

    def run(kernel, *args, grid, warmup, **kwargs):
        arguments = dict(zip(kernel.arg_names, args, strict=False))
        for name in kernel.arg_names[len(args) :]:
            arguments[name] = kwargs.pop(name)
        target = GPUTarget("cuda", capability, WARP_SIZE)
        compiled = triton.compile(specialize(kernel, arguments), target, options=kwargs)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY_BYTES[capability]
        print(f"{capability}:{kernel.__name__}")

    return mock.patch.object(triton.JITFunction, "run", run)


def specialize(kernel, arguments):
    signature = {}
    constants = {}
    attributes = {}
    for index, parameter in enumerate(kernel.params):
        value = arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = f"*{TRITON_TYPES[value.dtype]}"
            attributes[index,] = DIVISIBLE_BY_16
        elif isinstance(value, float):
            signature[parameter.name] = "fp32"
        else:
            signature[parameter.name] = "i32"
            if value % 16 == 0 and not parameter.do_not_specialize:
                attributes[index,] = DIVISIBLE_BY_16
    return ASTSource(kernel, signature, constants, attributes)


class Launcher:
    """Calls the backend's operations on tensors of the right shapes."""

    def __init__(self, capability, dtype):
        with mock.patch.dict("os.environ", TRITON_INTERPRET="1"):
            self.backend = TritonBackend(CpuDevice(WorkerSettings(), None), torch.float32)
        self.backend.dtype = dtype
        self.backend.num_sms = 100
        self.backend.shared_memory_bytes = SHARED_MEMORY_BYTES[capability]

    def activations(self, num_tokens, width):
        return torch.zeros(num_tokens, width, dtype=self.backend.dtype)

    def attention(self, params, num_tokens, head_dim, rotary_dim, kv_cache_dtype, is_latent=False):
        batch = batch_of_one_sequence(num_tokens)
        heads = HeadConfig(num_heads=8, num_kv_heads=1 if is_latent else 2, head_dim=head_dim, is_latent=is_latent)
        qkv = self.activations(num_tokens, heads.qkv_size)
        cache = self.backend.allocate_kv_cache(1, heads, kv_cache_dtype)
        norm_weight = torch.ones(head_dim)
        rope = RopeParams(torch.zeros(1, rotary_dim), norm_weight, norm_weight, 1e-6) if rotary_dim else RopeParams()
        if params.sinks is not None:
            rope = replace(rope, v_norm_weight=norm_weight, q_scales=norm_weight)
        self.backend.rope_and_cache(batch, qkv, rope, cache)
        self.backend.paged_attention(batch, qkv, cache, params)

    def linear_and_embed(self, weight, num_tokens):
        x = self.activations(num_tokens, IN_FEATURES)
        self.backend.linear(x, self.backend.pack_matrix(weight, bias=torch.zeros(OUT_FEATURES)))
        self.backend.embed(torch.zeros(num_tokens, dtype=torch.int32), self.backend.pack_matrix(weight, bias=None))

    def grouped_linear(self, weight, num_tokens):
        x = self.activations(num_tokens, IN_FEATURES)
        matrix_ids = torch.zeros(num_tokens, dtype=torch.int32)
        self.backend.grouped_linear(x, self.backend.pack_stack([weight] * 2), matrix_ids)

    def other_operations(self, num_tokens, activation, bias, gated, normalize):
        width = 384
        batch = batch_of_one_sequence(num_tokens)
        x = self.activations(num_tokens, width)
        ones = torch.ones(width)
        self.backend.norm(x, x, NormParams(ones, 1e-6, ones if bias else None))
        self.backend.activate(x, x if gated else None, activation)
        routing = RoutingParams(1, normalize, "sigmoid", ones, ones, 8, 4) if bias else RoutingParams(1, normalize)
        _, topk_weights = self.backend.select_experts(x, routing)
        self.backend.selective_scan(batch, x, x, ScanParams(ones, ones, ones), torch.zeros(1, 2, 128, 64))
        self.backend.moe_combine(x, topk_weights, top_k=1)
        conv_states = torch.zeros(1, 3, width)
        self.backend.causal_conv1d(batch, x, torch.ones(4, width), ones if bias else None, conv_states)
        gates = self.activations(num_tokens, 2)
        delta_states = torch.zeros(1, 1, 128, 128)
        self.backend.gated_delta_rule(batch, x, gates, DeltaNetParams(1, ones, ones), delta_states)
        self.backend.sample(x.float(), params=torch.zeros(num_tokens, 5))
        self.backend.write_ngram_drafts(batch.token_ids, torch.ones(1, 3, dtype=torch.int32), 1, 1)


def batch_of_one_sequence(num_tokens):
    zero = np.zeros(1, int)
    packed = pack_batch(zero, zero, query_lens=zero + num_tokens, adapter_indices=zero, state_slots=zero)
    table = torch.zeros(1, 64, dtype=torch.int32)
    return Batch.from_packed(torch.from_numpy(packed), num_tokens, num_seqs=1, token_ids=table, block_tables=table)


def quantized_weight(quant_type, group_size, permuted):
    is_fp8 = quant_type == "fp8"
    codes = torch.zeros(OUT_FEATURES, IN_FEATURES, dtype=torch.uint8)
    scales = torch.ones(OUT_FEATURES, IN_FEATURES // group_size, dtype=torch.float32 if is_fp8 else torch.float16)
    zeros = None if is_fp8 else scales
    input_perm = torch.arange(IN_FEATURES, dtype=torch.int32) if permuted else None
    return QuantizedWeight(quant_type, codes, scales, zeros, IN_FEATURES, input_perm)


def compile_for_sm_80():
    launcher = Launcher(80, torch.float16)
    windowed = AttentionParams(scale=1.0, sliding_window=100)
    softcapped = AttentionParams(scale=1.0, sliding_window=100, softcap=30.0)
    plain = AttentionParams(scale=1.0)
    with_sinks = AttentionParams(scale=1.0, sinks=torch.zeros(8))
    with compile_instead_of_launching(80):
        launcher.attention(windowed, num_tokens=1, head_dim=80, rotary_dim=20, kv_cache_dtype="fp8")
        launcher.attention(softcapped, num_tokens=2, head_dim=16, rotary_dim=16, kv_cache_dtype="auto")
        launcher.attention(plain, num_tokens=1, head_dim=576, rotary_dim=64, kv_cache_dtype="fp8", is_latent=True)
        launcher.attention(with_sinks, num_tokens=2, head_dim=512, rotary_dim=512, kv_cache_dtype="auto")
        launcher.linear_and_embed(quantized_weight("fp8", group_size=128, permuted=True), num_tokens=1)
        launcher.grouped_linear(random_gguf_weight("IQ4_XS", OUT_FEATURES, IN_FEATURES), num_tokens=1)
        launcher.linear_and_embed(random_gguf_weight("Q5_K", OUT_FEATURES, IN_FEATURES), num_tokens=64)
        launcher.grouped_linear(torch.zeros(16, IN_FEATURES), num_tokens=1)
        launcher.other_operations(num_tokens=1, activation="gelu", bias=True, gated=False, normalize=True)


def compile_for_sm_90():
    launcher = Launcher(90, torch.bfloat16)
    plain = AttentionParams(scale=1.0)
    with compile_instead_of_launching(90):
        launcher.attention(plain, num_tokens=2, head_dim=128, rotary_dim=128, kv_cache_dtype="auto")
        launcher.attention(plain, num_tokens=1, head_dim=256, rotary_dim=0, kv_cache_dtype="int8")
        launcher.attention(plain, num_tokens=1, head_dim=576, rotary_dim=64, kv_cache_dtype="auto", is_latent=True)
        bidirectional = replace(plain, is_bidirectional=True)
        launcher.attention(bidirectional, num_tokens=2, head_dim=32, rotary_dim=0, kv_cache_dtype="auto")
        launcher.linear_and_embed(quantized_weight("int4", group_size=32, permuted=False), num_tokens=64)
        launcher.grouped_linear(random_gguf_weight("MXFP4", OUT_FEATURES, IN_FEATURES), num_tokens=1)
        launcher.grouped_linear(random_gguf_weight("Q3_K", OUT_FEATURES, IN_FEATURES), num_tokens=1)
        launcher.grouped_linear(quantized_weight("int8", group_size=128, permuted=True), num_tokens=1)
        launcher.other_operations(num_tokens=2, activation="swiglu_oai", bias=False, gated=True, normalize=False)


if __name__ == "__main__":
    compile_for_sm_80()
    compile_for_sm_90()
