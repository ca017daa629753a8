"""Which sequences draft in a step, and how far. It goes by tokens alone, so all ranks decide alike."""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.batching.slots import SlotTable
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.runner.in_flight import InFlightStep

LONGEST_PAUSE = 64  # steps


@dataclass(frozen=True)
class DraftRequest:
    slot: int
    tokens: str  # so far, a character for each, since strings are quick to search
    most: int


class Drafter(Protocol):
    def __call__(self, wishes: list[DraftRequest], rows: int) -> list[list[int]]:
        """What may follow for each, with no more than `rows` tokens in all."""


@dataclass
class _Record:
    tokens: str
    reach: int  # the length of its next draft
    misses: int = 0  # drafts in a row of which nothing was accepted
    pause: int = 0

    def note(self, drafted: int, accepted: int) -> None:
        self.reach = max(self.reach, 2 * drafted) if accepted == drafted else max(accepted + 1, self.reach // 2)
        self.misses = 0 if accepted else self.misses + 1
        self.pause = min(LONGEST_PAUSE, 2**self.misses // 2 - 1) if self.misses > 1 else 0


class SpecDecoder:
    def __init__(self, device: Device, slots: SlotTable, drafter: Drafter, rows: int) -> None:
        """Drafts fill a step up to that many rows."""
        self._device, self._slots, self._drafter, self.rows = device, slots, drafter, rows
        self._records: dict[int, _Record] = {}  # by sequence
        self._unread: deque[InFlightStep] = deque()

    def clear(self) -> None:
        self._records.clear()
        self._unread.clear()

    def watch(self, flight: InFlightStep) -> None:
        self._unread.append(flight)

    def catch_up(self, step: Step) -> None:
        """Drafts follow from the last tokens, and a sequence goes on from where its last draft went wrong."""
        while self._unread and (self._unread[-1].drafts or self._may_draft(step) or self._unread[0].done()):
            self._read(self._unread.popleft())
        for sequence in step.removed_ids:
            self._records.pop(sequence, None)
        for join in step.new_sequences:
            if not join.grammar:  # its masks follow from tokens that stand
                self._records[join.sequence_id] = _Record("".join(map(chr, join.token_ids)), reach=4)

    def draft(self, step: Step) -> dict[int, list[int]]:
        wishes = {}
        for sequence, most in step.max_draft_tokens.items():
            if (record := self._records.get(sequence)) and record.pause:
                record.pause -= 1
            elif record:
                wishes[sequence] = DraftRequest(
                    self._slots.sequences[sequence].slot, record.tokens, min(most, record.reach)
                )
        if not wishes or (rows := self.rows - sum(step.num_scheduled_tokens)) <= 0:
            return {}
        drafts = dict(zip(wishes, self._drafter(list(wishes.values()), rows), strict=True))
        cells = [
            (wish.slot, position, token)
            for sequence, wish in wishes.items()
            for position, token in enumerate(drafts[sequence], len(wish.tokens))
        ]
        if cells:
            slots, positions, tokens = np.array(cells).T
            self._slots.write(slots, positions, self._device.upload(tokens.astype(np.int32)))
        return {sequence: draft for sequence, draft in drafts.items() if draft}

    def _may_draft(self, step: Step) -> bool:
        """Alike on all ranks: only a flight with drafts sets a pause, and each of those is read by the next step."""
        records = map(self._records.get, step.max_draft_tokens)
        return sum(step.num_scheduled_tokens) < self.rows and any(record and not record.pause for record in records)

    def _read(self, flight: InFlightStep) -> None:
        accepted = dict.fromkeys(flight.drafts, -1)
        for row, token in flight.valid.items():
            if record := self._records.get(sequence := flight.sequences[row].id):
                record.tokens += chr(token)
            if sequence in accepted:
                accepted[sequence] += 1
        for sequence, draft in flight.drafts.items():
            self._records[sequence].note(len(draft), accepted[sequence])
            self._slots.computed[self._slots.sequences[sequence].slot] -= len(draft) - accepted[sequence]


def share_rows(wanted: list[int], rows: int) -> list[int]:
    """A draft's first token is its likeliest, so all get one before any gets two."""
    given = [0] * len(wanted)
    turns = [index for depth in range(max(wanted)) for index, most in enumerate(wanted) if depth < most]
    for index in turns[:rows]:
        given[index] += 1
    return given
