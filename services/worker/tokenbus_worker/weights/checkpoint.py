"""The interface of a source of weights, and two sources: safetensors files, and a random generator."""

import math
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.model.tensor_names import canonical_name, is_text_tensor
from tokenbus_worker.weights.malloc_trim import HeapTrimmer
from tokenbus_worker.weights.quantization.formats import choose_format
from tokenbus_worker.weights.quantization.random_weights import RandomLayer, random_quantized_weight, sample_weight
from tokenbus_worker.weights.quantization.unquantized_layers import unquantized_layer_pattern
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType, Weight
from tokenbus_worker.weights.safetensors_file import FLOAT_DTYPES, TensorInfo, list_tensors
from tokenbus_worker.weights.stacked_experts import STACK_NAME, ExpertTensor, split_stacks

QUANTIZATION_SUFFIXES = ("qweight", "weight_packed", "scales")  # Only a quantized layer stores these tensors.
RANDOM_PARAMETER_STD = 0.1  # The standard deviation of the random tensors that are not matrices.


class Checkpoint(Protocol):
    dtype: torch.dtype  # The dtype of the unquantized matrices.
    quant_type: QuantType | None  # The type of the quantized matrices, if there are any and all have one.
    is_output_major: bool  # Whether even GPT-2's linear layers are stored as [out_features, in_features].

    def has(self, name: str) -> bool:
        """Whether the tensor is stored. A quantized layer has a ".weight", whatever its format calls the tensor."""

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A memory-mapped tensor in its stored dtype. Pages are read when touched, and freed with the tensor."""

    def linear(self, name: str, out_features: int, in_features: int) -> Weight:
        """The weight of a linear layer. `name` is the layer's, without ".weight"."""

    def are_untied(self, name: str, other_name: str) -> bool:
        """Whether both tensors are stored and differ. transformers then unties them, whatever the config says."""

    def num_weights(self) -> int | None:
        """The number of weights in the stored matrices, or None if nothing is stored."""

    def quantized_bytes(self) -> int:
        """The stored size of the quantized matrices that no `quant_type` describes."""

    def quantized_samples(self) -> list[QuantizedWeight]:
        """A small matrix in every quantized layout that is stored, for the kernel self-check."""


class SafetensorsCheckpoint:
    """The weights in safetensors files. A `dtype` of None keeps the dtype in which most matrices are stored."""

    is_output_major = False

    def __init__(
        self,
        paths: list[Path],
        dtype: torch.dtype | None,
        quantization_config: dict[str, Any] | None = None,
        is_wanted: Callable[[str], bool] = is_text_tensor,
    ) -> None:
        self._format = choose_format(quantization_config) if quantization_config else None
        self.quant_type = self._format.quant_type if self._format else None
        stored_tensors = _index_tensors(paths, is_wanted)
        self._tensors: dict[str, TensorInfo | ExpertTensor] = {**split_stacks(stored_tensors), **stored_tensors}
        self._heap_trimmer = HeapTrimmer()
        self._check_no_stray_quantization()

        stored_dtype = self._most_common_dtype()
        if stored_dtype not in FLOAT_DTYPES:
            raise FatalError(
                f"the weights in {paths[0].name} have the type {stored_dtype}; bf16, fp16 or fp32 is needed"
            )
        self.dtype = dtype or FLOAT_DTYPES[stored_dtype]

    def has(self, name: str) -> bool:
        return canonical_name(name) in self._tensors or self._is_quantized(name.removesuffix(".weight"))

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(".weight") and self._is_quantized(name.removesuffix(".weight")):
            raise FatalError(f"{name} is quantized, which only the matrices of linear layers may be")
        return self._read(name, shape)

    def linear(self, name: str, out_features: int, in_features: int) -> Weight:
        if self._format and self._is_quantized(name):
            return self._format.read(_SafetensorsLayer(self, name, out_features, in_features))
        weight = self._read(f"{name}.weight", (out_features, in_features))
        if weight.dtype not in FLOAT_DTYPES.values():
            raise FatalError(f"{name}.weight has the type {weight.dtype}, which no quantization_config explains")
        return weight.to(self.dtype)

    def are_untied(self, name: str, other_name: str) -> bool:
        if not self.has(name) or not self.has(other_name):
            return False
        info = self._tensors.get(canonical_name(name))
        other_info = self._tensors.get(canonical_name(other_name))
        if info is None or other_info is None:  # A quantized layer may store its weight under another suffix.
            return True
        return info.dtype_name != other_info.dtype_name or not torch.equal(info.read(), other_info.read())

    def num_weights(self) -> int:
        total = 0
        for name, info in self._tensors.items():
            layer_name, _, suffix = name.rpartition(".")
            is_matrix = len(info.shape) == 2 and suffix == "weight"
            if STACK_NAME.fullmatch(name):  # Its experts are counted one by one.
                continue
            if self._format and info is self._find_qweight(layer_name):
                total += math.prod(info.shape) * self._format.pack_factor
            elif is_matrix:
                total += math.prod(info.shape)
        return total

    def quantized_bytes(self) -> int:
        return 0

    def quantized_samples(self) -> list[QuantizedWeight]:
        return [sample_weight(self._format)] if self._format else []

    def _most_common_dtype(self) -> str:
        """The header's name for the dtype of most matrices. Quantized matrices do not count."""
        counts: Counter[str] = Counter()
        for name, info in self._tensors.items():
            if len(info.shape) == 2 and name.endswith(".weight"):
                counts[info.dtype_name] += 1
        for dtype_name, _ in counts.most_common():
            if dtype_name in FLOAT_DTYPES or self._format is None:
                return dtype_name
        return "none"

    def _check_no_stray_quantization(self) -> None:
        """Ignoring such a tensor would give wrong output. AWQ, for example, stores scales for some activations."""
        for name in self._tensors:
            layer_name, _, suffix = name.rpartition(".")
            if suffix in QUANTIZATION_SUFFIXES and not self._is_quantized(layer_name):
                raise FatalError(f"{name} is stored, but config.json has no quantization_config that applies it")

    def _is_quantized(self, layer_name: str) -> bool:
        """The stored tensors decide, because configs list the unquantized layers in too many different ways."""
        return self._find_qweight(layer_name) is not None

    def _find_qweight(self, layer_name: str) -> TensorInfo | ExpertTensor | None:
        if self._format is None:
            return None
        info = self._tensors.get(canonical_name(f"{layer_name}.{self._format.qweight_suffix}"))
        if info is None or info.dtype_name in FLOAT_DTYPES:
            return None
        return info

    def _read(self, name: str, *allowed_shapes: tuple[int, ...]) -> Tensor:
        info = self._tensors.get(canonical_name(name))
        if info is None:
            raise FatalError(f"the model's safetensors files lack {name}, which its config.json calls for")
        if info.shape not in allowed_shapes:
            raise FatalError(
                f"{name} has the shape {info.shape} in {info.path.name}, but config.json says {allowed_shapes[0]}"
            )
        self._heap_trimmer.record_read(info.num_bytes)
        return info.read()


def _index_tensors(paths: list[Path], is_wanted: Callable[[str], bool]) -> dict[str, TensorInfo]:
    """By canonical name."""
    tensors = {}
    for path in paths:
        for info in list_tensors(path):
            if is_wanted(info.name):
                tensors[canonical_name(info.name)] = info
    return tensors


@dataclass(frozen=True)
class _SafetensorsLayer:
    """The `StoredLayer` from which a quantization format reads."""

    checkpoint: SafetensorsCheckpoint
    name: str
    out_features: int
    in_features: int

    def has(self, suffix: str) -> bool:
        return self.checkpoint.has(f"{self.name}.{suffix}")

    def read(self, suffix: str, *allowed_shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.checkpoint._read(f"{self.name}.{suffix}", *allowed_shapes)
        if dtype is not None and tensor.dtype != dtype:
            raise FatalError(f"{self.name}.{suffix} has the type {tensor.dtype}, but its format calls for {dtype}")
        return tensor


class RandomCheckpoint:
    """Random weights, seeded by name, so that all processes on the same kind of device get the same values."""

    is_output_major = False

    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization_config: dict[str, Any] | None = None
    ) -> None:
        self.dtype = dtype
        self._device = device
        self._format = choose_format(quantization_config) if quantization_config else None
        self.quant_type = self._format.quant_type if self._format else None
        self._unquantized_layers = unquantized_layer_pattern(quantization_config or {})

    def has(self, name: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.randn(shape, generator=self._generator(name), device=self._device)
        if len(shape) == 2:
            # Dividing by the root of in_features keeps the activations near 1.
            return values.div_(math.sqrt(shape[1])).to(self.dtype)
        is_norm_weight = len(shape) == 1 and name.endswith("weight")
        mean = 1 if is_norm_weight else 0
        return (RANDOM_PARAMETER_STD * values + mean).to(self.dtype)

    def linear(self, name: str, out_features: int, in_features: int) -> Weight:
        if self._format and not self._unquantized_layers.search(name):
            layer = RandomLayer(out_features, in_features, self._device, self._generator(name))
            return random_quantized_weight(self._format, layer)
        return self.tensor(f"{name}.weight", (out_features, in_features))

    def are_untied(self, name: str, other_name: str) -> bool:
        return False

    def num_weights(self) -> None:
        return None

    def quantized_bytes(self) -> int:
        return 0

    def quantized_samples(self) -> list[QuantizedWeight]:
        return [sample_weight(self._format)] if self._format else []

    def _generator(self, name: str) -> torch.Generator:
        device = "cpu" if self._device.type == "meta" else self._device  # The meta device has no generator.
        return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
