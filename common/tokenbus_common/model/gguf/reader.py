"""Reading the metadata and the list of tensors from a GGUF file, or from all parts of a split one."""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from tokenbus_common.errors import FatalError

T = TypeVar("T")

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
PART_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
MAGIC = b"GGUF"
PREAMBLE = struct.Struct("<4sIQQ")  # the magic, the version, and the numbers of tensors and of keys
ARRAY_HEADER = struct.Struct("<IQ")  # the type of the items, and their number
STRING_LENGTH = struct.Struct("<Q")
VERSIONS = (2, 3)
MAX_HEADER_BYTES = 256 << 20  # A vocabulary of 262,144 tokens with its merges takes 16 MB.
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
MAX_STRINGS = 1 << 22  # in one array
MAX_DIMS = 4  # of a tensor


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    name: str
    type_name: str
    shape: tuple[int, ...]  # in torch's order, so that a matrix is [out_features, in_features]
    start: int  # in bytes, from the beginning of the file
    num_bytes: int

    @property
    def num_weights(self) -> int:
        return math.prod(self.shape)


class GgufFile:
    """`path` may be any part of a split file. Every tensor is known to be whole and of a served type."""

    def __init__(self, path: Path) -> None:
        self.paths = [path.with_name(name) for name in part_names(path.name)]
        self.path = self.paths[0]
        readers = [_read_part(part) for part in self.paths]
        self._fields = readers[0].fields  # Only the first part has the model's metadata.
        self.tensors = {tensor.name: tensor for reader in readers for tensor in reader.listed_tensors}

        num_parts = self.get("split.count", int) or 1
        if num_parts != len(self.paths):
            raise FatalError(
                f"{path} is one of {num_parts} parts, whose names must end in -00001-of-0000N.gguf and so on"
            )
        if self.get("split.tensors.count", int) not in (None, len(self.tensors)):
            raise FatalError(f"the parts of {self.path} do not belong together: some of its tensors are in none")

    def get(self, key: str, kind: type[T]) -> T | None:
        """The key's value, which must be of that kind: bool, int, float, str or list."""
        value = self.value(key)
        if kind is float and isinstance(value, int):
            value = float(value)
        if value is not None and not isinstance(value, kind):
            raise FatalError(f"{self.path} is broken: its {key} must be of the type {kind.__name__}")
        if isinstance(value, float) and not math.isfinite(value):
            raise FatalError(f"{self.path} is broken: its {key} is {value}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise FatalError(f"{self.path} cannot be served: its metadata has no {key}")
        return value

    def value(self, key: str) -> object:
        field = self._fields.get(key)
        if field is None:
            return None
        try:
            return _decode(field)
        except UnicodeError:
            raise FatalError(f"{self.path} is broken: its {key} is not in UTF-8") from None

    def raw_values(self, prefix: str) -> dict[str, bytes]:
        """The stored bytes of every key that begins with `prefix`, which are quicker to hash than to decode."""
        return {key: field.parts[-1].tobytes() for key, field in self._fields.items() if key.startswith(prefix)}

    def floats(self, tensor_name: str) -> list[float] | None:
        """A small F32 tensor that holds settings, such as a rope's factors."""
        tensor = self.tensors.get(tensor_name)
        if tensor is None:
            return None
        if tensor.type_name != "F32":
            raise FatalError(f"{self.path} is broken: its {tensor_name} must be of the type F32")
        values: list[float] = np.fromfile(tensor.path, "<f4", tensor.num_weights, offset=tensor.start).tolist()
        return values


def part_names(name: str) -> list[str]:
    """The names of all parts of a split file, from that of any one. Any other file is its own only part."""
    suffix = PART_SUFFIX.search(name)
    if suffix is None or int(suffix[2]) == 0:
        return [name]
    stem = name[: suffix.start()]
    return [f"{stem}-{number:05}-of-{suffix[2]}.gguf" for number in range(1, int(suffix[2]) + 1)]


def _read_part(path: Path) -> "_Reader":
    try:
        _check_preamble(path)
        return _Reader(path)
    except FileNotFoundError:
        raise FatalError(f"there is no file {path}") from None
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error}") from None
    except (EOFError, struct.error):
        raise FatalError(f"{path} is cut short or broken: it ends within its metadata") from None
    except (ValueError, KeyError, OverflowError) as error:
        raise FatalError(f"{path} is broken: {str(error)[:200]}") from None


def _check_preamble(path: Path) -> None:
    with path.open("rb") as file:
        preamble = file.read(PREAMBLE.size)
    if not preamble.startswith(MAGIC):
        raise FatalError(f"{path} is no GGUF file: it begins with {preamble!r}")
    _, version, num_tensors, num_keys = PREAMBLE.unpack(preamble)
    if version not in VERSIONS:
        raise FatalError(f"{path} has the GGUF version {version}; versions 2 and 3 are served, in little-endian")
    if max(num_tensors, num_keys) > MAX_ENTRIES:
        raise ValueError(f"it claims {num_tensors} tensors and {num_keys} keys, and the limit is {MAX_ENTRIES}")


class _Reader(GGUFReader):
    """gguf's reader, made to notice the end of the file and to leave an array in one piece.

    It would make two numpy arrays for every token and every merge, which takes many seconds in every service.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.listed_tensors: list[GgufTensor] = []
        super().__init__(path)

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        end = offset + np.dtype(dtype).itemsize * int(count)
        if end > len(self.data):
            raise EOFError
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its metadata goes past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return np.frombuffer(self.data.data[offset:end], dtype)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        raw_item_type, num_items = ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
        item_type = GGUFValueType(raw_item_type)
        start = orig_offs + ARRAY_HEADER.size
        if item_type == GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._end_of_strings(start, num_items) - start)
        elif item_type == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], num_items)
        return ARRAY_HEADER.size + items.nbytes, [items], [0], [GGUFValueType.ARRAY, item_type]

    def _end_of_strings(self, offset: int, num_strings: int) -> int:
        if num_strings > MAX_STRINGS:
            raise ValueError(f"it claims an array of {num_strings} strings, and the limit is {MAX_STRINGS}")
        buffer = self.data.data
        read_length = STRING_LENGTH.unpack_from
        for _ in range(num_strings):
            offset += STRING_LENGTH.size + read_length(buffer, offset)[0]
        return offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """As in llama.cpp, tensors must follow each other. That shows up a damaged offset, type or shape."""
        self.listed_tensors = [self._describe_tensor(field, int(start_offs)) for field in fields]
        if not self.listed_tensors:  # The first part of a split file may have the metadata alone.
            return
        end = int(start_offs)
        for tensor in self.listed_tensors:
            expected_start = end + -end % int(self.alignment)
            if tensor.start != expected_start:
                raise ValueError(f"{tensor.name} begins at byte {tensor.start}, and should at {expected_start}")
            end = tensor.start + tensor.num_bytes
        if end > len(self.data):
            raise FatalError(f"{self._path} is cut short: it has {len(self.data)} bytes, and its tensors need {end}")

    def _describe_tensor(self, field: ReaderField, data_start: int) -> GgufTensor:
        *_, dims, raw_type, offset = field.parts
        if len(dims) > MAX_DIMS:
            raise ValueError(f"{field.name} claims {len(dims)} dimensions, and the limit is {MAX_DIMS}")
        tensor_type = self._served_type(field.name, int(raw_type[0]))
        shape = tuple(reversed(dims.tolist()))
        block_size, block_bytes = GGML_QUANT_SIZES[tensor_type]
        if not shape or 0 in shape or shape[-1] % block_size != 0:
            raise ValueError(f"{field.name} has the shape {shape}, which its type {tensor_type.name} cannot have")
        num_bytes = math.prod(shape) // block_size * block_bytes
        return GgufTensor(self._path, field.name, tensor_type.name, shape, data_start + int(offset[0]), num_bytes)

    def _served_type(self, tensor_name: str, number: int) -> GGMLQuantizationType:
        is_known = number in GGML_QUANT_SIZES
        type_name = GGMLQuantizationType(number).name if is_known else f"number {number}"
        served = (*FLOAT_TYPES, *QUANTIZED_TYPES)
        if type_name not in served:
            raise FatalError(
                f"{self._path} cannot be served: {tensor_name[:200]} has the type {type_name}. "
                f"The served types are {', '.join(served)}"
            )
        return GGMLQuantizationType(number)


def _decode(field: ReaderField) -> object:
    data = field.parts[-1]
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return _decode_strings(data.tobytes())
    if field.types[0] == GGUFValueType.ARRAY:
        return data.tolist()
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(data[0]))  # The shortest decimal is what was written: 0.6, and not 0.6000000238.
    return field.contents()


def _decode_strings(data: bytes) -> list[str]:
    strings = []
    end = 0
    while end < len(data):
        start = end + STRING_LENGTH.size
        end = start + STRING_LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end].decode())
    return strings
