"""What a logits step is given."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokenbus_common.request import Sampling
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.slots import Sequence


@dataclass(frozen=True)
class Row:
    index: int  # in the logits
    sequence: Sequence
    position: int  # of the token to be chosen


@dataclass(frozen=True)
class LogitsStep:
    """`apply(logits, rows, tokens, device)` changes its rows in place, and never waits for the device."""

    wanted: Callable[[Sampling], bool]
    apply: Callable[[Tensor, list[Row], Tensor, Device], None]
