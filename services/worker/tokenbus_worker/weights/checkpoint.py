"""Where weights come from: safetensors files, or a random generator."""

import math
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.heap import Sweeper
from tokenbus_worker.weights.quantization.formats import choose_format
from tokenbus_worker.weights.quantization.weight import QuantType, Weight
from tokenbus_worker.weights.stored import FLOAT_TYPES, Stored, list_tensors

PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "transformer.": "",  # GPT-2 is published without it, and saved with it
}
TOWERS = {"visual", "vision_tower", "vision_model", "audio_tower", "multi_modal_projector", "mtp"}


class Checkpoint(Protocol):
    dtype: torch.dtype  # of the matrices that are not quantized
    quant_type: QuantType | None  # of those that are

    def has(self, name: str) -> bool:
        """Whether that tensor is stored. A quantized layer has a ".weight", whatever its format calls it."""

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """In its stored type, and mapped: only what is touched is read, and its pages go when the tensor does."""

    def linear(self, name: str, outputs: int, inputs: int) -> Weight:
        """The matrix of a layer, whose name has no ".weight"."""

    def differ(self, first: str, second: str) -> bool:
        """Whether both are stored, with other values. transformers then unties them, whatever the config says."""

    def num_weights(self) -> int | None:
        """The number of weights in the stored matrices."""


class SafetensorsCheckpoint:
    def __init__(
        self, paths: list[Path], dtype: torch.dtype | None, quantization_config: dict[str, Any] | None = None
    ) -> None:
        self._format = choose_format(quantization_config) if quantization_config else None
        self.quant_type = self._format.quant_type if self._format else None
        listed = (entry for path in paths for entry in list_tensors(path))
        self._entries = {text_name(entry.name): entry for entry in listed if not in_tower(entry.name)}
        self._sweeper = Sweeper()
        self._refuse_strays()
        types = Counter(e.type for name, e in self._entries.items() if len(e.shape) == 2 and name.endswith(".weight"))
        stored = next((name for name, _ in types.most_common() if name in FLOAT_TYPES or not self._format), "none")
        if stored not in FLOAT_TYPES:
            raise FatalError(f"the weights in {paths[0].name} have the type {stored}; bf16, fp16 or fp32 is needed")
        self.dtype = dtype or FLOAT_TYPES[stored]

    def has(self, name: str) -> bool:
        return text_name(name) in self._entries or self._codes(name.removesuffix(".weight")) is not None

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(".weight") and self._codes(name.removesuffix(".weight")):
            raise FatalError(f"{name} is quantized, which only the matrices of linear layers may be")
        return self._read(name, shape)

    def linear(self, name: str, outputs: int, inputs: int) -> Weight:
        if self._format and self._codes(name):
            return self._format.read(_Layer(self, name, outputs, inputs))
        weight = self._read(f"{name}.weight", (outputs, inputs))
        if weight.dtype not in FLOAT_TYPES.values():
            raise FatalError(f"{name}.weight has the type {weight.dtype}, which no quantization_config explains")
        return weight.to(self.dtype)

    def differ(self, first: str, second: str) -> bool:
        if not (self.has(first) and self.has(second)):
            return False
        one, other = (self._entries.get(text_name(name)) for name in (first, second))
        return not (one and other and one.type == other.type and torch.equal(one.read(), other.read()))

    def num_weights(self) -> int:
        total = 0
        for name, entry in self._entries.items():
            layer, _, part = name.rpartition(".")
            if self._format and entry is self._codes(layer):
                total += math.prod(entry.shape) * self._format.codes_per_element
            elif (len(entry.shape) == 2 and part == "weight") or (len(entry.shape) == 3 and layer.endswith("experts")):
                total += math.prod(entry.shape)
        return total

    def _refuse_strays(self) -> None:
        """Such as the scales that AWQ puts after some activations, without which the output is wrong."""
        for name in self._entries:
            layer, _, part = name.rpartition(".")
            if part in ("qweight", "weight_packed", "scales") and not self._codes(layer):
                raise FatalError(f"{name} is stored, but config.json has no quantization_config that applies it")

    def _codes(self, layer: str) -> Stored | None:
        """The tensors say which layers were left alone: the lists in the config name them in too many ways."""
        entry = self._format and self._entries.get(text_name(f"{layer}.{self._format.codes_name}"))
        return entry if entry and entry.type not in FLOAT_TYPES else None

    def _read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        if (entry := self._entries.get(text_name(name))) is None:
            raise FatalError(f"the model's safetensors files lack {name}, which its config.json calls for")
        if entry.shape not in shapes:
            raise FatalError(
                f"{name} has the shape {entry.shape} in {entry.path.name}, but config.json says {shapes[0]}"
            )
        self._sweeper.note(entry.end - entry.start)
        return entry.read()


@dataclass(frozen=True)
class _Layer:
    checkpoint: SafetensorsCheckpoint
    name: str
    outputs: int
    inputs: int

    def has(self, part: str) -> bool:
        return self.checkpoint.has(f"{self.name}.{part}")

    def read(self, part: str, *shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.checkpoint._read(f"{self.name}.{part}", *shapes)
        if dtype not in (None, tensor.dtype):
            raise FatalError(f"{self.name}.{part} has the type {tensor.dtype}, but its format calls for {dtype}")
        return tensor


def text_name(name: str) -> str:
    for prefix, replacement in PREFIXES.items():
        if name.startswith(prefix):
            return replacement + name.removeprefix(prefix)
    return name


def in_tower(name: str) -> bool:
    """Whether it belongs to a part of a multimodal model that text never passes through."""
    return not TOWERS.isdisjoint(name.split(".")[:2])


class RandomCheckpoint:
    """The same weights in every process on the same kind of device."""

    def __init__(self, dtype: torch.dtype, place: torch.device) -> None:
        self.dtype, self._place = dtype, place
        self.quant_type: QuantType | None = None

    def has(self, name: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(self._place).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=self._place)
        if len(shape) == 2:
            return values.div_(math.sqrt(shape[1])).to(self.dtype)  # keeps activations near 1
        return (0.1 * values + (len(shape) == 1 and name.endswith("weight"))).to(self.dtype)

    def linear(self, name: str, outputs: int, inputs: int) -> Weight:
        return self.tensor(f"{name}.weight", (outputs, inputs))

    def differ(self, first: str, second: str) -> bool:
        return False

    def num_weights(self) -> None:
        return None
