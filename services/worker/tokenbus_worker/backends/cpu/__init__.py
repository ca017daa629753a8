"""The backend on the C++ kernels: weights with their own values, fp32 activations, and an fp16 or 8-bit KV cache.

A row gives the same bits alone and in any batch, with any number of threads.
"""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import get_args

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.backends.cpu.arguments import (
    CACHE_TYPES,
    address,
    as_batch,
    as_cache,
    as_matrix,
    as_rows,
)
from tokenbus_worker.backends.cpu.memory import Scratch
from tokenbus_worker.backends.cpu.packing import Packer
from tokenbus_worker.backends.interface import (
    Activation,
    AttentionParams,
    Backend,
    DeltaNetParams,
    Forward,
    HeadConfig,
    KVCache,
    KVCacheDtype,
    Matrix,
    NormParams,
    RopeParams,
)
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.weights.quantization.weight import Weight

ACTIVATIONS = get_args(Activation)
SLOWER_BUILDS = {"avx512": ["avx2", "portable"], "avx2": ["portable"], "neon": ["portable"], "portable": []}


def instruction_sets() -> list[str]:
    """The builds that run on this CPU, the fastest first."""
    best = _kernels("portable").best_instruction_set()
    return [best, *SLOWER_BUILDS[best]]


def _kernels(instruction_set: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}._{instruction_set}")
    except ModuleNotFoundError:
        raise ImportError(
            "its kernels were not built; install a C++20 compiler and Python's headers, then install tokenbus again"
        ) from None


class CpuBackend(Backend):
    dtype = torch.float32
    max_mixed_graph_rows = 512  # in larger steps Python vanishes

    def __init__(self, device: Device, instruction_set: str | None = None) -> None:
        if device.place.type != "cpu":
            raise FatalError(f"the cpu backend cannot run on {device.place}")
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"cpu/{instruction_set}"
        self._device, self._kernels = device, _kernels(instruction_set)
        self._engine = self._kernels.Engine(device.threads)
        self._packer, self._scratch = Packer(self._kernels, self._engine), Scratch()
        torch.set_num_threads(1)  # torch's own threads spin after each of its operations, on the kernels' cores

    def pack_matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        return self._packer.pack([weight], bias)

    def pack_stack(self, weights: Sequence[Weight]) -> Matrix:
        return self._packer.pack(weights, None)

    def allocate_kv_cache(self, blocks: int, heads: HeadConfig, kv_type: KVCacheDtype) -> KVCache:
        shape = (blocks, heads.num_kv_heads, BLOCK_SIZE * (heads.head_dim + -heads.head_dim % self._kernels.PANEL))
        keys, values = (self._device.zeros(shape, CACHE_TYPES[kv_type]) for _ in "kv")
        scales = (
            None
            if kv_type == "auto"
            else self._device.zeros((blocks, heads.num_kv_heads, 2, BLOCK_SIZE), torch.float32)
        )
        return KVCache(keys, values, heads, scales)

    def gather_token_ids(self, batch: Batch) -> Tensor:
        out = self._scratch.take(1, batch.num_tokens)[0].view(torch.int32)
        self._engine.tokens(as_batch(batch), out.data_ptr())
        return out

    def embed(self, indices: Tensor, matrix: Matrix, first: int = 0, scale: float = 1.0) -> Tensor:
        out, end = self._scratch.take(len(indices), matrix.in_features), first + matrix.out_features
        self._engine.embed(indices.data_ptr(), len(indices), as_matrix(matrix), first, end, scale, as_rows(out))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        packed, rows = as_matrix(matrix), x.shape[0]
        out = self._scratch.take(rows, packed[3])
        self._engine.linear(as_rows(x), rows, packed, as_rows(out))
        return out if packed[3] == matrix.out_features else out[:, : matrix.out_features]

    def grouped_linear(self, x: Tensor, stack: Matrix, choices: Tensor) -> Tensor:
        packed, rows = as_matrix(stack), len(choices)
        out = self._scratch.take(rows, packed[3])
        self._engine.linear_by_choice(as_rows(x), rows // len(x), choices.data_ptr(), rows, packed, as_rows(out))
        return out[:, : stack.out_features]

    def topk_softmax(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        choices, weights = self._scratch.take(2, len(logits) * count)
        self._engine.route(as_rows(logits), *logits.shape, count, normalize, choices.data_ptr(), weights.data_ptr())
        return choices.view(torch.int32), weights

    def moe_combine(self, x: Tensor, weights: Tensor, count: int) -> Tensor:
        out = self._scratch.take(len(x) // count, x.shape[1])
        self._engine.blend(as_rows(x), weights.data_ptr(), len(out), count, x.shape[1], as_rows(out))
        return out

    def add(self, x: Tensor, update: Tensor) -> None:
        self._engine.add(as_rows(x), as_rows(update), *x.shape)

    def norm(self, residual: Tensor, update: Tensor | None, scale: NormParams) -> Tensor:
        out, parameters = self._scratch.take(*residual.shape), (address(scale.weight), address(scale.bias))
        self._engine.norm(as_rows(residual), as_rows(update), *out.shape, *parameters, scale.epsilon, as_rows(out))
        return out

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        out = self._scratch.take(*x.shape)
        self._engine.activate(as_rows(x), as_rows(factor), *out.shape, ACTIVATIONS.index(activation), as_rows(out))
        return out

    def rope_and_cache(self, batch: Batch, qkv: Tensor, rotation: RopeParams, cache: KVCache) -> None:
        norms = address(rotation.q_norm_weight), address(rotation.k_norm_weight), rotation.epsilon
        self._engine.rotate_and_store(
            as_batch(batch), as_rows(qkv), as_rows(rotation.cos_sin_cache), *norms, as_cache(cache)
        )

    def paged_attention(self, batch: Batch, qkv: Tensor, cache: KVCache, focus: AttentionParams) -> Tensor:
        out = self._scratch.take(batch.num_tokens, cache.heads.num_heads * cache.heads.head_dim)
        numbers = focus.scale, focus.sliding_window or 1 << 31, focus.softcap or 0
        self._engine.attend(as_batch(batch), as_rows(qkv), as_cache(cache), *numbers, as_rows(out))
        return out

    def causal_conv1d(self, batch: Batch, x: Tensor, taps: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        out, layer = self._scratch.take(*x.shape), (address(taps), address(bias), *taps.shape, address(states))
        self._engine.convolve(as_batch(batch), as_rows(x), layer, as_rows(out))
        return out

    def gated_delta_rule(
        self, batch: Batch, qkv: Tensor, gates: Tensor, delta: DeltaNetParams, states: Tensor
    ) -> Tensor:
        out = self._scratch.take(batch.num_tokens, states.shape[1] * states.shape[3])
        layer = (
            address(delta.decay_rates),
            address(delta.dt_bias),
            delta.num_key_heads,
            *states.shape[1:],
            address(states),
        )
        self._engine.recur(as_batch(batch), as_rows(qkv), as_rows(gates), layer, as_rows(out))
        return out

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        words = as_rows(allowed.view(torch.int32))
        self._engine.restrict(as_rows(logits), rows.data_ptr(), len(rows), logits.shape[1], *words)

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int32)
        self._engine.sample(as_rows(logits), *logits.shape, draws.data_ptr(), out.data_ptr())
        return out

    def graph_sizes(self) -> list[int]:
        return [1]  # padding costs arithmetic here, so other sizes are recorded as they come

    def capture(self, forward: Forward) -> Forward:
        recording = self._kernels.Recording()
        self._engine.record(recording)
        try:
            last = forward()
            result = self._scratch.shared(*last.shape)  # else each of hundreds of recordings would hold a buffer
            self._engine.activate(as_rows(last), (0, 0), *last.shape, ACTIVATIONS.index("identity"), as_rows(result))
        finally:
            self._engine.record(None)

        def replay() -> Tensor:
            self._engine.replay(recording)
            return result

        return replay
