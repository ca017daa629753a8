"""The tensors of a safetensors file. The library would parse the whole header again for each mapping of its own."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenbus_common.errors import FatalError

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TYPES = {
    **FLOAT_TYPES,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
LENGTH_BYTES = 8  # of the number that opens the file and gives the header's length


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    type: str
    shape: tuple[int, ...]
    start: int  # in the file
    end: int

    def read(self) -> Tensor:
        """Through a mapping that the tensor alone holds, so that its pages go when it does."""
        if (dtype := TYPES.get(self.type)) is None:
            raise FatalError(f"{self.name} in {self.path.name} has the type {self.type}, which cannot be read")
        try:
            data = torch.from_file(str(self.path), shared=False, size=self.end, dtype=torch.uint8)[self.start :]
        except RuntimeError as error:
            raise FatalError(f"cannot read {self.path}: {error}") from None
        if self.start % dtype.itemsize:  # the format does not promise alignment
            data = data.clone()
        return data.view(dtype).view(self.shape)


def list_tensors(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "pt"), path.open("rb") as file:  # the first vets the header against the file
            first = LENGTH_BYTES + int.from_bytes(file.read(LENGTH_BYTES), "little")
            header = json.loads(file.read(first - LENGTH_BYTES))
    except (SafetensorError, OSError) as error:
        raise FatalError(f"cannot read {path}: {error}") from None
    return [
        Stored(path, name, each["dtype"], tuple(each["shape"]), *(first + offset for offset in each["data_offsets"]))
        for name, each in header.items()
        if name != "__metadata__"
    ]
