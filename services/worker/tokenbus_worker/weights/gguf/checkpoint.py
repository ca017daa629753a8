"""A GGUF file as the source of a model's weights."""

import math
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.model.gguf.files import GgufFiles
from tokenbus_common.model.gguf.reader import GgufTensor
from tokenbus_worker.weights.gguf.blocks import unpack
from tokenbus_worker.weights.gguf.layout import GgufLayout, Location
from tokenbus_worker.weights.malloc_trim import HeapTrimmer
from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType, Weight
from tokenbus_worker.weights.safetensors_file import FLOAT_DTYPES

NUM_SAMPLE_ROWS = 64


class GgufCheckpoint:
    """A `dtype` of None leaves every unquantized matrix in its stored dtype."""

    is_output_major = True
    quant_type: QuantType | None = None  # Every matrix has a type of its own.

    def __init__(self, files: GgufFiles, dtype: torch.dtype | None) -> None:
        self._path = files.file.path
        self._config = files.config()
        self._layout = GgufLayout(files.file, self._config)
        self._chosen_dtype = dtype
        self._heap_trimmer = HeapTrimmer()
        self._matrices = [tensor for tensor in self._layout.tensors if len(tensor.shape) > 1]

        weights_by_type: Counter[str] = Counter()
        for tensor in self._matrices:
            weights_by_type[tensor.type_name] += tensor.num_weights
        main_type = max(weights_by_type, key=weights_by_type.__getitem__, default="")
        # A quantized file does not say what its model was trained in, and activations may overflow fp16.
        self.dtype = dtype or FLOAT_DTYPES.get(main_type, torch.bfloat16)

    def has(self, name: str) -> bool:
        return self._layout.locate(name) is not None

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        location = self._locate(name, shape)
        if location.tensor.type_name not in FLOAT_DTYPES:
            raise FatalError(f"{location.tensor.name} is quantized, which only the matrices of linear layers may be")
        values = self._read_floats(location).reshape(shape)
        return location.restore_values(values.float()) if location.restore_values else values

    def linear(self, name: str, out_features: int, in_features: int) -> Weight:
        if name.endswith(".kv_b_proj") and not self.has(f"{name}.weight"):
            return self._join_kv_b_proj(name, (out_features, in_features))
        location = self._locate(f"{name}.weight", (out_features, in_features))
        if location.tensor.type_name in FLOAT_DTYPES:
            matrix = self._read_floats(location).view(out_features, in_features)
            return matrix.to(self._chosen_dtype or matrix.dtype)
        weight = unpack(location.tensor.type_name, self._read_rows(location))
        if location.column_order is None:
            return weight
        return replace(weight, input_perm=location.column_order.argsort().int())  # Columns cannot leave their blocks.

    def are_untied(self, name: str, other_name: str) -> bool:
        return self.has(name) and self.has(other_name)

    def num_weights(self) -> int:
        return sum(tensor.num_weights for tensor in self._matrices)

    def quantized_bytes(self) -> int:
        return sum(tensor.num_bytes for tensor in self._quantized_matrices())

    def quantized_samples(self) -> list[QuantizedWeight]:
        samples = []
        for tensor in {tensor.type_name: tensor for tensor in self._quantized_matrices()}.values():
            *_, out_features, in_features = tensor.shape
            location = Location(tensor, (min(NUM_SAMPLE_ROWS, out_features), in_features))
            samples.append(unpack(tensor.type_name, self._read_rows(location)))
        return samples

    def _join_kv_b_proj(self, name: str, shape: tuple[int, int]) -> Tensor:
        """Newer files hold MLA's projections of the keys and of the values apart, by head, and the first transposed."""
        num_heads = self._config["num_attention_heads"]
        latent_dim = shape[1]
        k_b_shape = (num_heads, latent_dim, self._config["qk_nope_head_dim"])
        v_b_shape = (num_heads, self._config["v_head_dim"], latent_dim)
        keys = self._read_dense(name.replace("kv_b_proj", "k_b_proj"), k_b_shape)
        values = self._read_dense(name.replace("kv_b_proj", "v_b_proj"), v_b_shape)
        return torch.cat([keys.mT, values], dim=1).reshape(shape).to(self.dtype)

    def _read_dense(self, name: str, shape: tuple[int, int, int]) -> Tensor:
        tensor = self._locate(f"{name}.weight", shape).tensor
        location = Location(tensor, (shape[0] * shape[1], shape[2]))
        if tensor.type_name in FLOAT_DTYPES:
            return self._read_floats(location).float().view(shape)
        return unpack(tensor.type_name, self._read_rows(location)).dequantize().reshape(shape)

    def _quantized_matrices(self) -> list[GgufTensor]:
        return [tensor for tensor in self._matrices if tensor.type_name not in FLOAT_DTYPES]

    def _locate(self, name: str, shape: tuple[int, ...]) -> Location:
        location = self._layout.locate(name)
        if location is None:
            raise FatalError(f"{self._path} lacks the tensor for {name}, which its metadata calls for")
        if _squeezed(location.shape) != _squeezed(shape):  # The converter drops and adds dimensions of size 1.
            raise FatalError(
                f"{location.tensor.name} has the shape {location.shape} in {self._path}, but its metadata says {shape}"
            )
        return location

    def _read_floats(self, location: Location) -> Tensor:
        """[num_rows, all other dimensions]"""
        dtype = FLOAT_DTYPES[location.tensor.type_name]
        rows = self._read_rows(location)
        if rows.storage_offset() % dtype.itemsize != 0:  # A file may choose any alignment.
            rows = rows.clone()
        values = rows.view(dtype)
        return values if location.column_order is None else values[:, location.column_order]

    def _read_rows(self, location: Location) -> Tensor:
        """[num_rows, row_bytes] in uint8, in transformers' order. The mapping's pages are freed with the tensor."""
        tensor = location.tensor
        num_rows = location.shape[0]
        row_bytes = tensor.num_bytes * math.prod(location.shape[1:]) // tensor.num_weights
        start = tensor.start + location.first_row * row_bytes
        end = start + num_rows * row_bytes
        self._heap_trimmer.record_read(end - start)
        try:
            mapping = torch.from_file(str(tensor.path), shared=False, size=end, dtype=torch.uint8)
        except RuntimeError as error:
            raise FatalError(f"cannot read {tensor.path}: {error}") from None
        rows = mapping[start:].view(num_rows, row_bytes)
        return rows if location.row_order is None else rows.index_select(0, location.row_order)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
