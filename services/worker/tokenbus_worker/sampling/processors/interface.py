"""The interface of a logits processor."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device


@dataclass(frozen=True)
class LogitsRow:
    index: int  # into the logits
    sequence: Sequence
    position: int  # of the token to be sampled


class LogitsProcessor(ABC):
    def __init__(self, device: Device) -> None:
        self._device = device

    @abstractmethod
    def applies_to(self, sequence: Sequence) -> bool:
        """Asked once, when the sequence is added."""

    def add_sequence(self, sequence: Sequence) -> None:  # noqa: B027
        """Prepare for a sequence to which the processor applies. It replaces any earlier one in its slot."""

    def prepare(self, rows: list[LogitsRow]) -> None:  # noqa: B027
        """The host's work for the next `apply`. It comes before any processor's `apply`, which may wait for logits."""

    @abstractmethod
    def apply(self, logits: Tensor, rows: list[LogitsRow], token_ids: Tensor) -> None:
        """Change these rows of `logits` in place. `token_ids` is the slot table's, [slot, position]."""
