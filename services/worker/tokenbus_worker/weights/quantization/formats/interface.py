"""What a format of quantized checkpoints provides, and what it reads from."""

from abc import abstractmethod
from typing import Annotated, Literal, Protocol

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt
from torch import Tensor

from tokenbus_worker.weights.quantization.weight import QuantizedWeight, QuantType

Unset = Annotated[None, BeforeValidator(lambda value: value or None)]  # a setting that cannot be obeyed
GroupSize = PositiveInt | Literal[-1]  # -1: a whole row


class StoredLayer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    def has(self, part: str) -> bool: ...

    def read(self, part: str, *shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """The tensor "<name>.<part>", which must have one of those shapes."""


class QuantFormat(BaseModel):
    """The fields are quantization_config's. The makers' tools add notes on their runs to it, which are let pass."""

    model_config = ConfigDict(frozen=True)

    @property
    @abstractmethod
    def quant_type(self) -> QuantType: ...

    @property
    @abstractmethod
    def codes_name(self) -> str:
        """What a layer's tensor of codes is called."""

    @property
    def codes_per_element(self) -> int:
        return {"int4": 8, "int8": 4, "fp8": 1}[self.quant_type]

    @abstractmethod
    def read(self, layer: StoredLayer) -> QuantizedWeight: ...
