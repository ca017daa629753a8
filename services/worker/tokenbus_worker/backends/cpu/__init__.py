"""The backend on the C++ kernels: weights in their own type, fp32 arithmetic, and an fp16 KV cache.

A row gives the same bits alone and in any batch, with any number of threads.
"""

import importlib
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.messages import BLOCK_TOKENS
from tokenbus_worker.backends.cpu.memory import Arena, Scratch
from tokenbus_worker.backends.interface import Backend, Cache, Forward, Heads, Matrix, Rotation
from tokenbus_worker.batch import Batch
from tokenbus_worker.devices.interface import Device

WEIGHT_TYPES = [torch.float32, torch.float16, torch.bfloat16]  # numbered as in module.cpp


def instruction_sets() -> list[str]:
    """The builds that run on this CPU, the fastest first."""
    return ["avx2", "portable"] if _kernels("portable").has_avx2() else ["portable"]


def _kernels(instruction_set: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}._{instruction_set}")
    except ModuleNotFoundError:
        raise ImportError(
            "its kernels were not built; install a C++20 compiler and Python's headers, then install tokenbus again"
        ) from None


class CpuBackend(Backend):
    dtype = torch.float32

    def __init__(self, device: Device, instruction_set: str | None = None) -> None:
        if device.place.type != "cpu":
            raise FatalError(f"the cpu backend cannot run on {device.place}")
        instruction_set = instruction_set or instruction_sets()[0]
        self.name = f"cpu/{instruction_set}"
        self._device, self._kernels = device, _kernels(instruction_set)
        self._engine = self._kernels.Engine(device.threads)
        self._arena, self._scratch = Arena(), Scratch()
        torch.set_num_threads(1)  # torch's own threads spin after each of its operations, on the kernels' cores

    def matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        (outputs, inputs), panel = weight.shape, self._kernels.PANEL
        padding = -outputs % self._kernels.PIECE_COLUMNS
        packed = self._arena.take((outputs + padding) * inputs, weight.dtype).view(-1, inputs, panel)
        matrix = Matrix(packed, None if bias is None else F.pad(bias.float(), (0, padding)), outputs, inputs)
        weight = weight.contiguous()
        self._engine.pack(weight.data_ptr(), outputs, _matrix(matrix))
        return matrix

    def cache(self, blocks: int, heads: Heads) -> Cache:
        shape = (blocks, heads.kv, BLOCK_TOKENS * (heads.size + -heads.size % self._kernels.PANEL))
        return Cache(self._device.zeros(shape, torch.float16), self._device.zeros(shape, torch.float16), heads)

    def embed(self, batch: Batch, matrix: Matrix, first_token: int) -> Tensor:
        out = self._scratch.take(batch.rows, matrix.inputs)
        self._engine.embed(_batch(batch), _matrix(matrix), first_token, first_token + matrix.outputs, _rows(out))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        packed, rows = _matrix(matrix), x.shape[0]
        out = self._scratch.take(rows, packed[3])
        self._engine.linear(_rows(x), rows, packed, _rows(out))
        return out if packed[3] == matrix.outputs else out[:, : matrix.outputs]

    def norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        rows, width = residual.shape
        out, added = self._scratch.take(rows, width), (0, 0) if update is None else _rows(update)
        self._engine.norm(_rows(residual), added, rows, width, weight.data_ptr(), epsilon, _rows(out))
        return out

    def activate(self, x: Tensor) -> Tensor:
        out = self._scratch.take(x.shape[0], x.shape[1] // 2)
        self._engine.activate(_rows(x), *out.shape, _rows(out))
        return out

    def rotate_and_store(self, batch: Batch, qkv: Tensor, rotation: Rotation, cache: Cache) -> None:
        tensors = map(_address, (rotation.angles, rotation.query_scale, rotation.key_scale))
        self._engine.rotate_and_store(_batch(batch), _rows(qkv), *tensors, rotation.epsilon, _cache(cache))

    def attend(self, batch: Batch, qkv: Tensor, cache: Cache, scale: float) -> Tensor:
        out = self._scratch.take(batch.rows, cache.heads.queries * cache.heads.size)
        self._engine.attend(_batch(batch), _rows(qkv), _cache(cache), scale, _rows(out))
        return out

    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int32)
        self._engine.sample(_rows(logits), *logits.shape, draws.data_ptr(), out.data_ptr())
        return out

    def graph_sizes(self) -> list[int]:
        return list(range(1, 33))  # every size, since padding costs arithmetic here; in larger steps Python vanishes

    def capture(self, forward: Forward) -> Forward:
        recording = self._kernels.Recording()
        self._engine.record(recording)
        try:
            result = forward()
        finally:
            self._engine.record(None)

        def replay() -> Tensor:
            self._engine.replay(recording)
            return result

        return replay


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rows(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.stride()[0]


def _matrix(matrix: Matrix) -> tuple[int, int, int, int, int]:
    weight, (panels, inputs, panel) = matrix.weight, matrix.weight.shape
    return WEIGHT_TYPES.index(weight.dtype), weight.data_ptr(), _address(matrix.bias), panels * panel, inputs


def _cache(cache: Cache) -> tuple[int, ...]:
    return cache.keys.data_ptr(), cache.values.data_ptr(), cache.heads.queries, cache.heads.kv, cache.heads.size


def _batch(batch: Batch) -> tuple[int, ...]:
    tensors = batch.slots, batch.positions, batch.starts, batch.tokens, batch.tables
    return batch.rows, batch.sequences, *map(Tensor.data_ptr, tensors), batch.tokens.stride()[0]
