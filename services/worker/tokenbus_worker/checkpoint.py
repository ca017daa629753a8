"""Where weights come from: safetensors files, or a random generator."""

import math
import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenbus_common.errors import FatalError

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Checkpoint(Protocol):
    dtype: torch.dtype

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        """That part of a tensor whose whole must have that shape."""

    def differ(self, first: str, second: str) -> bool:
        """Whether both are stored, with other values. transformers then unties them, whatever the config says."""


class SafetensorsCheckpoint:
    def __init__(self, paths: list[Path], dtype: torch.dtype | None) -> None:
        self._paths: dict[str, Path] = {}
        types = []
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (it is no dict)
                    self._paths[name] = path
                    types += [file.get_slice(name).get_dtype()] if len(file.get_slice(name).get_shape()) == 2 else []
        stored = max(set(types), key=types.count, default="none")
        if stored not in FLOAT_TYPES:
            raise FatalError(f"the weights in {paths[0].name} have the type {stored}; bf16, fp16 or fp32 is needed")
        self.dtype = dtype or FLOAT_TYPES[stored]

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if name not in self._paths:
            raise FatalError(f"the model's safetensors files lack {name}, which its config.json calls for")
        with _open(self._paths[name]) as file:  # each time, so that the pages of what was read are let go
            stored = file.get_slice(name)
            if (found := tuple(stored.get_shape())) != shape:
                raise FatalError(
                    f"{name} has the shape {found} in {self._paths[name].name}, but config.json says {shape}"
                )
            tensor: Tensor = stored[part]
        return tensor.to(self.dtype) if len(shape) == 2 else tensor

    def differ(self, first: str, second: str) -> bool:
        if first not in self._paths or second not in self._paths:
            return False
        with _open(self._paths[first]) as one, _open(self._paths[second]) as other:
            return not torch.equal(one.get_tensor(first), other.get_tensor(second))


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise FatalError(f"cannot read {path}: {error}") from None


class RandomCheckpoint:
    """The same weights in every process on the same kind of device."""

    def __init__(self, dtype: torch.dtype, place: torch.device) -> None:
        self.dtype, self._place = dtype, place

    def read(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(name.encode()))
        values: Tensor = torch.randn(shape, generator=generator, device=self._place)[part]
        if len(shape) == 2:
            return (values / math.sqrt(shape[1])).to(self.dtype)  # keeps activations near 1
        return (0.1 * values + name.endswith("weight")).to(self.dtype)

    def differ(self, first: str, second: str) -> bool:
        return False
