"""What the model runner requires of a model, and what start-up requires of a model's config."""

from abc import abstractmethod
from typing import Any, Protocol

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor

from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.layers.interface import CacheSizes, CacheTensors
from tokenbus_worker.layers.loader import WeightLoader


class Model(Protocol):
    vocab_size: int
    # A graph can capture the forward pass only if it computes through the backend and the parallel group alone.
    capturable: bool
    has_capturable_logits: bool  # the same, for `logits`

    def allocate(self, cache_sizes: CacheSizes) -> CacheTensors:
        """Allocate the KV cache and the state cache, in place of any earlier ones."""

    def __call__(self, batch: Batch) -> Tensor:
        """The forward pass, which gives the last hidden states as [num_tokens, hidden_size]."""

    def logits(self, hidden_states: Tensor) -> Tensor:
        """[num_rows, hidden_size] to [num_rows, vocab_size] in fp32."""


class ModelConfig(BaseModel):
    """A validated config.json that can build its model."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    vocab_size: PositiveInt
    quantization_config: dict[str, Any] | None = None
    # Only random weights take their dtype from the config. Stored weights have a dtype already.
    dtype: str = Field("bfloat16", validation_alias=AliasChoices("dtype", "torch_dtype"))

    @property
    def recurrent(self) -> bool:
        """Whether any layer keeps a recurrent state."""
        return False

    @property
    def has_attention(self) -> bool:
        """Whether any layer has a KV cache."""
        return True

    @property
    def rope_depends_on_length(self) -> bool:
        """Whether another --max-total-tokens may give a token other keys and logits."""
        return False

    @abstractmethod
    def build(self, loader: WeightLoader) -> Model: ...

    @abstractmethod
    def num_weights(self) -> int:
        """An estimate, with which start-up refuses random weights that would not fit before generating any."""

    @abstractmethod
    def tiny_config(self, vocab_size: int) -> "ModelConfig":
        """A small model for the kernel self-check, with the same kernels and the same shape of heads as this one."""
