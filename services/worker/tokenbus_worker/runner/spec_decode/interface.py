"""What speculative decoding with drafts on the host shares with that on the device."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, TypeVar

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.batching.slots import SlotTable
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.runner.in_flight import Drafts, InFlightStep

DrafterT = TypeVar("DrafterT")


class BaseSpecDecoder(ABC, Generic[DrafterT]):
    """For every step, call `update`, then `propose`, and `track` once the step is launched."""

    def __init__(
        self, device: Device, slot_table: SlotTable, drafter: DrafterT, max_draft_tokens: int, max_step_tokens: int
    ) -> None:
        self.max_step_tokens = max_step_tokens  # draft tokens fill a step up to this size
        self._max_draft_tokens = max_draft_tokens  # for one sequence
        self._device = device
        self._slot_table = slot_table
        self._drafter = drafter
        self.clear()

    def clear(self) -> None:
        """Begin with no sequence and no step. A subclass sets up its own state here."""
        self._unread_steps: deque[InFlightStep] = deque()

    @abstractmethod
    def update(self, step: Step) -> None:
        """Read the results of earlier steps, then remove and add the sequences that `step` lists."""

    @abstractmethod
    def propose(self, step: Step) -> Drafts:
        """Choose the step's draft tokens, and write them into the sequences' slots."""

    def track(self, in_flight: InFlightStep) -> None:
        """The step is launched, and a later `update` reads its result."""
        self._unread_steps.append(in_flight)
