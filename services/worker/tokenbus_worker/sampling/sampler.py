"""From logits to tokens, with each sequence's own settings."""

import numpy as np
from torch import Tensor

from tokenbus_common.settings import SharedSettings
from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.batching.slots import Sequence, SlotTable
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.sampling.logprobs import Scores
from tokenbus_worker.sampling.processors import logits_steps
from tokenbus_worker.sampling.processors.interface import Row
from tokenbus_worker.sampling.tensors import SamplingTensors


class Sampler:
    def __init__(self, loader: WeightLoader, slots: SlotTable, vocabulary: int, settings: SharedSettings) -> None:
        self._device, self._backend, self._ranks, self._slots = (
            loader.device,
            loader.backend,
            loader.parallel_group,
            slots,
        )
        self._steps, self._draws = (
            logits_steps(settings, loader.backend),
            SamplingTensors(slots.padding_slot, vocabulary),
        )
        self._wanted = np.zeros((slots.padding_slot, len(self._steps)), bool)  # by each slot
        self._tops = np.full(slots.padding_slot, -1)  # each slot's `logprobs`

    def add_sequence(self, sequence: Sequence) -> None:
        self._draws.add_sequence(sequence.slot, sequence.sampling)
        self._wanted[sequence.slot] = [each.wanted(sequence) for each in self._steps]
        self._tops[sequence.slot] = -1 if sequence.sampling.logprobs is None else sequence.sampling.logprobs

    def choose(
        self, logits: Tensor, sequences: list[Sequence], slots: Ints, positions: Ints
    ) -> tuple[Tensor, tuple[list[int], Scores] | None]:
        """A token for each row, and the scores of those rows that want any."""
        scored = np.flatnonzero(self._tops[slots] >= 0)
        scored_rows = self._device.upload(scored) if len(scored) else None
        logprobs = None if scored_rows is None else logits[scored_rows].log_softmax(1)
        wanted = self._wanted[slots]
        for index in np.flatnonzero(wanted.any(axis=0)):
            rows = [Row(row, sequences[row], int(positions[row])) for row in wanted[:, index].nonzero()[0].tolist()]
            self._steps[index].apply(logits, rows, self._slots.tokens, self._device)
        tokens = self.draw(logits, slots, positions)
        if logprobs is None:
            return tokens, None
        tops = self._tops[slots[scored]].tolist()
        return tokens, (scored.tolist(), Scores(logprobs, tokens[scored_rows], tops, self._device))

    def draw(self, logits: Tensor, slots: Ints, positions: Ints) -> Tensor:
        """The tokens also go to those positions of the slots."""
        tokens = self._backend.sample(logits, self._device.upload(self._draws.at(slots, positions)))
        self._ranks.broadcast(tokens)
        self._slots.write(slots, positions, tokens)
        return tokens
