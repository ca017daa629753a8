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
from tokenbus_common.protocol.steps import BLOCK_TOKENS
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
    Backend,
    Cache,
    Delta,
    Focus,
    Forward,
    Heads,
    KvType,
    Matrix,
    Rotation,
    Scale,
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
    ragged_rows = 512  # in larger steps Python vanishes

    def __init__(self, device: Device, instruction_set: str | None = None) -> None:
        if device.place.type != "cpu":
            raise FatalError(f"the cpu backend cannot run on {device.place}")
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"cpu/{instruction_set}"
        self._device, self._kernels = device, _kernels(instruction_set)
        self._engine = self._kernels.Engine(device.threads)
        self._packer, self._scratch = Packer(self._kernels, self._engine), Scratch()
        torch.set_num_threads(1)  # torch's own threads spin after each of its operations, on the kernels' cores

    def matrix(self, weight: Weight, bias: Tensor | None) -> Matrix:
        return self._packer.pack([weight], bias)

    def stack(self, weights: Sequence[Weight]) -> Matrix:
        return self._packer.pack(weights, None)

    def cache(self, blocks: int, heads: Heads, kv_type: KvType) -> Cache:
        shape = (blocks, heads.kv, BLOCK_TOKENS * (heads.size + -heads.size % self._kernels.PANEL))
        keys, values = (self._device.zeros(shape, CACHE_TYPES[kv_type]) for _ in "kv")
        scales = None if kv_type == "auto" else self._device.zeros((blocks, heads.kv, 2, BLOCK_TOKENS), torch.float32)
        return Cache(keys, values, heads, scales)

    def tokens(self, batch: Batch) -> Tensor:
        out = self._scratch.take(1, batch.rows)[0].view(torch.int32)
        self._engine.tokens(as_batch(batch), out.data_ptr())
        return out

    def embed(self, indices: Tensor, matrix: Matrix, first: int = 0, scale: float = 1.0) -> Tensor:
        out, end = self._scratch.take(len(indices), matrix.inputs), first + matrix.outputs
        self._engine.embed(indices.data_ptr(), len(indices), as_matrix(matrix), first, end, scale, as_rows(out))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        packed, rows = as_matrix(matrix), x.shape[0]
        out = self._scratch.take(rows, packed[3])
        self._engine.linear(as_rows(x), rows, packed, as_rows(out))
        return out if packed[3] == matrix.outputs else out[:, : matrix.outputs]

    def linear_by_choice(self, x: Tensor, stack: Matrix, choices: Tensor) -> Tensor:
        packed, rows = as_matrix(stack), len(choices)
        out = self._scratch.take(rows, packed[3])
        self._engine.linear_by_choice(as_rows(x), rows // len(x), choices.data_ptr(), rows, packed, as_rows(out))
        return out[:, : stack.outputs]

    def route(self, logits: Tensor, count: int, normalize: bool) -> tuple[Tensor, Tensor]:
        choices, weights = self._scratch.take(2, len(logits) * count)
        self._engine.route(as_rows(logits), *logits.shape, count, normalize, choices.data_ptr(), weights.data_ptr())
        return choices.view(torch.int32), weights

    def blend(self, x: Tensor, weights: Tensor, count: int) -> Tensor:
        out = self._scratch.take(len(x) // count, x.shape[1])
        self._engine.blend(as_rows(x), weights.data_ptr(), len(out), count, x.shape[1], as_rows(out))
        return out

    def add(self, x: Tensor, update: Tensor) -> None:
        self._engine.add(as_rows(x), as_rows(update), *x.shape)

    def norm(self, residual: Tensor, update: Tensor | None, scale: Scale) -> Tensor:
        out, parameters = self._scratch.take(*residual.shape), (address(scale.weight), address(scale.bias))
        self._engine.norm(as_rows(residual), as_rows(update), *out.shape, *parameters, scale.epsilon, as_rows(out))
        return out

    def activate(self, x: Tensor, factor: Tensor | None, activation: Activation) -> Tensor:
        out = self._scratch.take(*x.shape)
        self._engine.activate(as_rows(x), as_rows(factor), *out.shape, ACTIVATIONS.index(activation), as_rows(out))
        return out

    def rotate_and_store(self, batch: Batch, qkv: Tensor, rotation: Rotation, cache: Cache) -> None:
        norms = address(rotation.query_scale), address(rotation.key_scale), rotation.epsilon
        self._engine.rotate_and_store(as_batch(batch), as_rows(qkv), as_rows(rotation.angles), *norms, as_cache(cache))

    def attend(self, batch: Batch, qkv: Tensor, cache: Cache, focus: Focus) -> Tensor:
        out = self._scratch.take(batch.rows, cache.heads.queries * cache.heads.size)
        numbers = focus.scale, focus.window or 1 << 31, focus.softcap or 0
        self._engine.attend(as_batch(batch), as_rows(qkv), as_cache(cache), *numbers, as_rows(out))
        return out

    def convolve(self, batch: Batch, x: Tensor, taps: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        out, layer = self._scratch.take(*x.shape), (address(taps), address(bias), *taps.shape, address(states))
        self._engine.convolve(as_batch(batch), as_rows(x), layer, as_rows(out))
        return out

    def recur(self, batch: Batch, qkv: Tensor, gates: Tensor, delta: Delta, states: Tensor) -> Tensor:
        out = self._scratch.take(batch.rows, states.shape[1] * states.shape[3])
        layer = address(delta.rates), address(delta.biases), delta.key_heads, *states.shape[1:], address(states)
        self._engine.recur(as_batch(batch), as_rows(qkv), as_rows(gates), layer, as_rows(out))
        return out

    def restrict(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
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
