"""What the runner asks of a model, and start-up of its family."""

from abc import abstractmethod
from typing import Any, Protocol

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.layers.interface import CacheTensors
from tokenbus_worker.layers.loader import WeightLoader


class Model(Protocol):
    vocab_size: int
    capturable: bool  # it touches tensors through the backend and the ranks alone

    def allocate(self, blocks: int, states: int) -> CacheTensors: ...

    def __call__(self, batch: Batch) -> Tensor:
        """The last hidden state of each row."""

    def logits(self, hidden: Tensor) -> Tensor: ...


class ModelConfig(BaseModel):
    """A config.json that can put its model together."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    vocab_size: PositiveInt
    quantization_config: dict[str, Any] | None = None
    dtype: str = Field("bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))  # for random weights

    @abstractmethod
    def build(self, loader: WeightLoader) -> Model: ...

    @abstractmethod
    def num_weights(self) -> int:
        """Near enough to refuse random weights that do not fit, before any are made."""

    @abstractmethod
    def tiny_config(self, vocabulary: int) -> "ModelConfig":
        """A small model that needs the same kernels, for heads of the same shape."""
