"""Running steps. `launch` queues all of a step's work on the device and waits for none of it."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tokenbus_common.messages import Step, StepResult
from tokenbus_worker.backends.interface import Cache
from tokenbus_worker.batch import Batch, Ints
from tokenbus_worker.devices.interface import Device, Download
from tokenbus_worker.draws import Draws
from tokenbus_worker.graphs import Graphs
from tokenbus_worker.layers import Decoder
from tokenbus_worker.loader import Loader
from tokenbus_worker.logits import LOGITS_STEPS
from tokenbus_worker.logits.interface import Row
from tokenbus_worker.slots import Sequence, Slots


@dataclass(frozen=True)
class Flight:
    number: int
    sequences: list[Sequence]  # those that get a token
    tokens: Download

    def land(self) -> StepResult:
        result = StepResult(number=self.number, sequences=[], tokens=[], stopped=[])
        for sequence, token in zip(self.sequences, self.tokens.wait(), strict=True):
            if sequence.stopped:
                continue  # this step was launched before the host saw its stop token
            result.sequences.append(sequence.id)
            result.tokens.append(token)
            if token in sequence.stop_tokens:
                sequence.stopped = True
                result.stopped.append(sequence.id)
        return result


class Runner:
    def __init__(self, device: Device, loader: Loader, model: Decoder, batch_size: int) -> None:
        self._device, self._backend, self._ranks, self._model = device, loader.backend, loader.ranks, model
        self.slots = Slots(device, batch_size, loader.positions)
        self.graphs = Graphs(device, self.slots)
        self.caches: list[Cache] = []
        self._draws = Draws(batch_size, model.config.vocab_size)
        self._wanted = np.zeros((batch_size, len(LOGITS_STEPS)), bool)  # by each slot

    def allocate(self, blocks: int) -> None:
        """A cache of that many blocks for the scheduler to give out, and a spare one for padding rows."""
        self.graphs.clear()
        self.caches = self._model.caches(blocks + 1)
        self.slots.tables[self.slots.spare] = blocks

    def capture(self, sizes: list[int]) -> None:
        self.graphs.capture(self._backend, self._forward, sizes)

    def launch(self, step: Step) -> Flight:
        sequences, slots, positions, logits = self.compute(step)
        if logits is None:
            return Flight(step.number, [], self._device.download(self.slots.tokens[0, :0]))
        wanted = self._wanted[slots]
        for index in np.flatnonzero(wanted.any(axis=0)):
            rows = [Row(row, sequences[row], int(positions[row])) for row in wanted[:, index].nonzero()[0].tolist()]
            LOGITS_STEPS[index].apply(logits, rows, self.slots.tokens, self._device)
        tokens = self._backend.sample(logits, self._device.upload(self._draws.at(slots, positions)))
        self._ranks.agree(tokens)
        self.slots.append(slots, positions, tokens)
        return Flight(step.number, sequences, self._device.download(tokens))

    def compute(self, step: Step) -> tuple[list[Sequence], Ints, Ints, Tensor | None]:
        """Run the model. Returns the sequences that are due a token, their slots, its positions, and its logits."""
        for sequence in self.slots.apply(step):
            self._draws.seat(sequence.slot, sequence.sampling)
            self._wanted[sequence.slot] = [each.wanted(sequence.sampling) for each in LOGITS_STEPS]
        # A stopped sequence's last row is computed all the same: ranks learn of a stop at different times.
        sequences = list(map(self.slots.sequences.__getitem__, step.sequences))
        slots, counts = np.array([sequence.slot for sequence in sequences]), np.array(step.counts)
        computed = self.slots.computed[slots]
        ends = self.slots.computed[slots] = computed + counts
        due = (ends >= self.slots.given[slots]).nonzero()[0]

        if len(due) == sum(step.counts) and self.graphs.covers(len(due)):
            return sequences, slots, ends, self._model.logits(self.graphs.run(slots, computed))
        hidden = self._forward(self.slots.batch(slots, computed, counts))
        logits = self._model.logits(hidden[self._device.upload(counts.cumsum()[due] - 1)]) if len(due) else None
        return [sequences[index] for index in due], slots[due], ends[due], logits

    def _forward(self, batch: Batch) -> Tensor:
        return self._model(batch, self.caches)
