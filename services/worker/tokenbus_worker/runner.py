"""Running steps. `launch` queues all of a step's work on the device and waits for none of it."""

import numpy as np
from torch import Tensor

from tokenbus_common.grammar import Matchers
from tokenbus_common.messages import Step
from tokenbus_worker.backends.interface import Cache
from tokenbus_worker.batch import Batch, Ints
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.draws import Draws
from tokenbus_worker.flight import Flight
from tokenbus_worker.graphs import Graphs
from tokenbus_worker.guide import Guide
from tokenbus_worker.layers import Decoder
from tokenbus_worker.loader import Loader
from tokenbus_worker.logits import LOGITS_STEPS
from tokenbus_worker.logits.interface import Row
from tokenbus_worker.scores import Scores
from tokenbus_worker.slots import Sequence, Slots

SCORED_ROWS = 128  # of a prompt at a time, since each has logits for the whole vocabulary


class Runner:
    def __init__(self, device: Device, loader: Loader, model: Decoder, batch_size: int) -> None:
        self._device, self._backend, self._ranks, self._model = device, loader.backend, loader.ranks, model
        self.slots = Slots(device, batch_size, loader.positions)
        self.graphs = Graphs(device, self.slots)
        self.caches: list[Cache] = []
        self.matchers: Matchers | None = None
        self._prompt_scores: list[tuple[Sequence, Scores]] = []  # of the step being launched
        self._tops = np.full(batch_size, -1)  # each slot's `logprobs`
        self._draws = Draws(batch_size, model.config.vocab_size)
        self._wanted = np.zeros((batch_size, len(LOGITS_STEPS)), bool)  # by each slot

    def allocate(self, blocks: int) -> None:
        """A cache of that many blocks for the scheduler to give out, and a spare one for padding rows."""
        self.graphs.clear()
        self.caches = self._model.caches(blocks + 1)
        self.slots.tables[self.slots.spare] = blocks

    def capture(self, sizes: list[int]) -> None:
        if not self.graphs.covers(1):
            self.graphs.capture(self._backend, self._forward, sizes)

    def clear(self, ranks_change: bool = False) -> None:
        self.slots.clear()
        if ranks_change:
            self.graphs.clear()  # they hold the old meeting's collectives

    def launch(self, step: Step) -> Flight:
        sequences, slots, positions, logits = self.compute(step)
        if logits is None:
            nothing = self._device.download(self.slots.tokens[0, :0])
            return Flight(step.number, [], positions, nothing, None, self._prompt_scores)
        scored = np.flatnonzero(self._tops[slots] >= 0)
        scored_rows = self._device.upload(scored) if len(scored) else None
        logprobs = None if scored_rows is None else logits[scored_rows].log_softmax(1)
        wanted = self._wanted[slots]
        for index in np.flatnonzero(wanted.any(axis=0)):
            rows = [Row(row, sequences[row], int(positions[row])) for row in wanted[:, index].nonzero()[0].tolist()]
            LOGITS_STEPS[index].apply(logits, rows, self.slots.tokens, self._device)
        tokens = self._backend.sample(logits, self._device.upload(self._draws.at(slots, positions)))
        self._ranks.agree(tokens)
        self.slots.append(slots, positions, tokens)
        flight = Flight(step.number, sequences, positions, self._device.download(tokens), None, self._prompt_scores)
        if logprobs is not None:
            scores = Scores(logprobs, tokens[scored_rows], self._tops[slots[scored]].tolist(), self._device)
            flight.scores = [sequences[row] for row in scored], scores
        return flight

    def compute(self, step: Step) -> tuple[list[Sequence], Ints, Ints, Tensor | None]:
        """Run the model. Returns the sequences that are due a token, their slots, its positions, and its logits."""
        for join, sequence in zip(step.joins, self.slots.apply(step), strict=True):
            if join.grammar and self.matchers:
                sequence.grammar = Guide(self.matchers.start(join.grammar), join.prompt_length)
            self._draws.seat(sequence.slot, sequence.sampling)
            self._wanted[sequence.slot] = [each.wanted(sequence) for each in LOGITS_STEPS]
            self._tops[sequence.slot] = -1 if sequence.sampling.logprobs is None else sequence.sampling.logprobs
        self._prompt_scores = []
        # A stopped sequence's last row is computed all the same: ranks learn of a stop at different times.
        sequences = list(map(self.slots.sequences.__getitem__, step.sequences))
        slots, counts = np.array([sequence.slot for sequence in sequences]), np.array(step.counts)
        computed = self.slots.computed[slots]
        ends = self.slots.computed[slots] = computed + counts
        due = (ends >= self.slots.given[slots]).nonzero()[0]

        if len(due) == sum(step.counts) and self.graphs.covers(len(due)):
            return sequences, slots, ends, self._model.logits(self.graphs.run(slots, computed))
        hidden = self._forward(self.slots.batch(slots, computed, counts))
        for index, sequence in enumerate(sequences):
            if sequence.scores_prompt:
                self._score_prompt(sequence, hidden[counts[:index].sum() :][: counts[index]], int(computed[index]))
        logits = self._model.logits(hidden[self._device.upload(counts.cumsum()[due] - 1)]) if len(due) else None
        return [sequences[index] for index in due], slots[due], ends[due], logits

    def _score_prompt(self, sequence: Sequence, hidden: Tensor, first: int) -> None:
        """The row at each position from `first` on scores the prompt's next token."""
        following = self.slots.tokens[sequence.slot, first + 1 : sequence.prompt_length][: len(hidden)]
        for start in range(0, len(following), SCORED_ROWS):
            chosen = following[start : start + SCORED_ROWS]
            logprobs = self._model.logits(hidden[start : start + len(chosen)]).log_softmax(1)
            tops = [int(self._tops[sequence.slot])] * len(chosen)
            self._prompt_scores.append((sequence, Scores(logprobs, chosen, tops, self._device)))

    def _forward(self, batch: Batch) -> Tensor:
        return self._model(batch, self.caches)
