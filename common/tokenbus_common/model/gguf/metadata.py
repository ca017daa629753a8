"""Reading a model's settings from a GGUF file's metadata, within limits."""

from typing import TypeVar

from tokenbus_common.errors import FatalError
from tokenbus_common.model.gguf.reader import GgufFile

T = TypeVar("T")

# A worker allocates by these sizes before it compares them with the tensors. The limits are far above any model's.
MAX_CONTEXT_LENGTH = 1 << 24
MAX_WIDTH = 1 << 18  # of a layer
MAX_SMALL_SIZE = 1 << 12  # a head's or a convolution's size, or a number of heads or experts


class ModelMetadata:
    """A file's settings, by their keys without the architecture's name in front."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file = file
        self._architecture = architecture
        # Multi-token prediction layers follow the decoder's layers, and are not used.
        self.num_layers = self.require("block_count", int) - (self.get("nextn_predict_layers", int) or 0)
        if not 0 < self.num_layers <= len(file.tensors):
            raise FatalError(f"{file.path} is no whole model: {len(file.tensors)} tensors for {self.num_layers} layers")
        self.hidden_size = self.size("embedding_length", MAX_WIDTH)
        self.num_heads = self.size("attention.head_count", min(MAX_SMALL_SIZE, self.hidden_size))
        self.head_dim = self.size("attention.key_length", default=self.hidden_size // self.num_heads)

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.file.get(f"{self._architecture}.{key}", kind)

    def require(self, key: str, kind: type[T]) -> T:
        return self.file.require(f"{self._architecture}.{key}", kind)

    def size(
        self, key: str, limit: int = MAX_SMALL_SIZE, default: int | None = None, layers: list[int] | None = None
    ) -> int:
        """A number from 1 to `limit`, which all layers share, or all of `layers`.

        A file may list it by layer, with 0 for the layers that lack the part.
        """
        value = self.get(key, object) or default or self.require(key, object)
        if isinstance(value, list) and layers:
            value = [size for layer_idx, size in enumerate(value) if layer_idx in layers]
        sizes = set(value) - {0} if isinstance(value, list) else {value}
        size = sizes.pop() if len(sizes) == 1 else None
        if not isinstance(size, int) or size < 1:
            raise FatalError(f"{self.file.path} cannot be served: its {key} must be one positive number for all layers")
        if size > limit:
            raise FatalError(f"{self.file.path} is broken: its {key} is {size}, and the limit is {limit}")
        return size

    def optional_size(self, key: str, limit: int = MAX_SMALL_SIZE) -> int:
        """As `size`, but 0 if the model lacks the part."""
        return self.size(key, limit) if self.get(key, object) else 0

    def has_in_any_layer(self, suffix: str) -> bool:
        return any(name.endswith(f".{suffix}") for name in self.file.tensors)

    def layer_types(self, suffix: str, other_type: str) -> list[str]:
        """The layers that have the tensor are of `other_type`."""
        has_tensor = [f"blk.{index}.{suffix}" in self.file.tensors for index in range(self.num_layers)]
        return [other_type if is_other else "full_attention" for is_other in has_tensor]
