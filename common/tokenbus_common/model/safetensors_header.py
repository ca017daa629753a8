"""Reading the header of a safetensors file, which lists its tensors. It needs no torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HEADER_LENGTH_BYTES = 8  # A file begins with the length of its JSON header, as a little-endian integer.
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


@dataclass(frozen=True)
class SafetensorsHeader:
    entries: dict[str, Any]  # by tensor name: its "dtype", "shape" and "data_offsets", which are not checked
    data_start: int  # the byte of the file from which "data_offsets" count


def read_header(path: Path) -> SafetensorsHeader:
    """Raises OSError or ValueError."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
        entries = json.loads(file.read(header_length)) if 0 < header_length <= MAX_HEADER_BYTES else None
    if not isinstance(entries, dict):
        raise ValueError(f"{path.name} is no safetensors file")
    entries.pop("__metadata__", None)
    return SafetensorsHeader(entries, data_start=HEADER_LENGTH_BYTES + header_length)
