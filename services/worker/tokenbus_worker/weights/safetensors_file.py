"""Listing the tensors of a safetensors file, and memory-mapping one tensor at a time.

The safetensors library would parse the whole header again for every separate mapping.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.model.safetensors_header import read_header

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = {
    **FLOAT_DTYPES,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class TensorInfo:
    """One entry of a file's header. `start` and `end` are byte offsets from the beginning of the file."""

    path: Path
    name: str
    dtype_name: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def num_bytes(self) -> int:
        return self.end - self.start

    def read(self) -> Tensor:
        """Map the tensor. No other tensor shares the mapping, so its pages are freed with the tensor."""
        dtype = DTYPES.get(self.dtype_name)
        if dtype is None:
            raise FatalError(f"{self.name} in {self.path.name} has the type {self.dtype_name}, which cannot be read")
        try:
            mapping = torch.from_file(str(self.path), shared=False, size=self.end, dtype=torch.uint8)
        except RuntimeError as error:
            raise FatalError(f"cannot read {self.path}: {error}") from None
        data = mapping[self.start :]
        if self.start % dtype.itemsize != 0:  # The format does not guarantee alignment.
            data = data.clone()
        return data.view(dtype).view(self.shape)


def list_tensors(path: Path) -> list[TensorInfo]:
    try:
        with safe_open(path, "pt"):  # which validates the header against the file
            header = read_header(path)
    except (SafetensorError, OSError, ValueError) as error:
        raise FatalError(f"cannot read {path}: {error}") from None

    tensors = []
    for name, entry in header.entries.items():
        start, end = (header.data_start + offset for offset in entry["data_offsets"])
        tensors.append(TensorInfo(path, name, entry["dtype"], tuple(entry["shape"]), start, end))
    return tensors
