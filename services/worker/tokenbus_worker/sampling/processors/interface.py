"""What a logits step is given."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Device


@dataclass(frozen=True)
class Row:
    index: int  # in the logits
    sequence: Sequence
    position: int  # of the token to be chosen


@dataclass(frozen=True)
class LogitsProcessor:
    """`apply(logits, rows, tokens, device)` changes its rows in place."""

    wanted: Callable[[Sequence], bool]
    apply: Callable[[Tensor, list[Row], Tensor, Device], None]
