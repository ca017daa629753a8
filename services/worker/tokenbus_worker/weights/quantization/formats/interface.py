"""What a format of quantized checkpoints implements, and the stored layer that it reads from."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

# The type of a setting that tokenbus does not implement, and that must therefore be absent, false or empty.
Unsupported = Annotated[None, BeforeValidator(lambda value: value or None)]

PER_CHANNEL = -1  # The group_size that makes a whole row one group.
GroupSize = PositiveInt | Literal[-1]

PACK_FACTORS = {"int4": 8, "int8": 4, "fp4": 2, "fp8": 1}  # Integers are packed into int32, and fp4 into bytes.


class LayerShape(Protocol):
    @property
    def out_features(self) -> int: ...

    @property
    def in_features(self) -> int: ...


@dataclass(frozen=True)
class ScaleBlock:
    """The size of a block of weights that share one scale. A matrix's last blocks may be smaller."""

    num_rows: int
    num_columns: int

    @classmethod
    def per_tensor(cls, layer: LayerShape) -> "ScaleBlock":
        return cls(num_rows=layer.out_features, num_columns=layer.in_features)

    @classmethod
    def per_channel(cls, layer: LayerShape) -> "ScaleBlock":
        return cls(num_rows=1, num_columns=layer.in_features)

    @classmethod
    def per_group(cls, layer: LayerShape, group_size: int) -> "ScaleBlock":
        return cls.per_channel(layer) if group_size == PER_CHANNEL else cls(num_rows=1, num_columns=group_size)


class StoredLayer(LayerShape, Protocol):
    """One quantized linear layer of a checkpoint. Its tensors are named "<name>.<suffix>"."""

    @property
    def name(self) -> str: ...

    def has(self, suffix: str) -> bool: ...

    def read(self, suffix: str, *allowed_shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Raises a FatalError if the tensor is missing, or has another shape or dtype."""


class QuantFormat(BaseModel):
    """A `quantization_config` that can read the layers which it describes.

    Unknown settings are ignored, because quantization tools also record their calibration options there.
    """

    model_config = ConfigDict(frozen=True)

    @property
    @abstractmethod
    def quant_type(self) -> QuantType: ...

    @property
    @abstractmethod
    def qweight_suffix(self) -> str:
        """The last part of the name of the tensor that holds a layer's quantized weights."""

    @property
    def pack_factor(self) -> int:
        """The number of weights in one element of the qweight tensor."""
        return PACK_FACTORS[self.quant_type]

    @property
    def has_g_idx(self) -> bool:
        """Whether a group's input features are scattered, as with act-order."""
        return False

    @abstractmethod
    def scale_block(self, layer: LayerShape) -> ScaleBlock:
        """The weights that share a scale."""

    @abstractmethod
    def read(self, layer: StoredLayer) -> QuantizedWeight: ...
