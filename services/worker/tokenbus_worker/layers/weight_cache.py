"""Keeping packed matrices on disk, so that a later start neither rounds nor packs them again."""

import hashlib
import json
from collections.abc import Callable

import torch
from torch import Tensor

from tokenbus_worker.backends.interface import Matrix, MatrixSerializer
from tokenbus_worker.weights.cache_entry import EntryReader
from tokenbus_worker.weights.cache_folder import CacheFolder

KEY_LENGTH = 32  # in hexadecimal digits
HEADER_SIZE_BYTES = 4


class WeightCache:
    """An entry has the parts of one layer: a JSON header after its size, and then the bytes of the tensors."""

    def __init__(self, folder: CacheFolder, serializer: MatrixSerializer) -> None:
        self._folder = folder
        self._serializer = serializer
        self.num_hits = 0
        self.num_misses = 0

    def load(self, layer_key: object, pack: Callable[[], list[Matrix]]) -> list[Matrix]:
        """What `pack` gives, from disk if possible. The repr of `layer_key` must tell the model's layers apart."""
        name = hash_key(layer_key)
        if parts := self._folder.read(name, self._parse):
            self.num_hits += 1
            return parts
        self.num_misses += 1
        parts = pack()
        self._write(name, parts)
        return parts

    def _parse(self, entry: EntryReader) -> list[Matrix]:
        def fill(tensor: Tensor) -> None:
            entry.read_into(_bytes_of(tensor))

        header_size = int.from_bytes(entry.read(HEADER_SIZE_BYTES))
        descriptions = json.loads(entry.read(header_size))
        return [self._serializer.restore(description, fill) for description in descriptions]

    def _write(self, name: str, parts: list[Matrix]) -> None:
        descriptions = []
        tensors = []
        for part in parts:
            description, part_tensors = self._serializer.serialize(part)
            descriptions.append(description)
            tensors += part_tensors
        header = json.dumps(descriptions).encode()
        header = len(header).to_bytes(HEADER_SIZE_BYTES) + header
        self._folder.write(name, [memoryview(header), *map(_bytes_of, tensors)])


def hash_key(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:KEY_LENGTH]


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
