"""Running steps. `launch` queues all of a step's work on the device and, unless it drafts, waits for none of it."""

import numpy as np
from torch import Tensor

from tokenbus_common.protocol.steps import Step
from tokenbus_common.settings import SharedSettings
from tokenbus_common.text.grammar import GrammarCompiler
from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.batching.block_copier import BlockCopier
from tokenbus_worker.batching.grammar_state import GrammarState
from tokenbus_worker.batching.graphs import GraphRunner
from tokenbus_worker.batching.slots import Sequence, SlotTable
from tokenbus_worker.layers.interface import CacheTensors
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import Model
from tokenbus_worker.runner.in_flight import InFlightStep
from tokenbus_worker.runner.spec_decode.decoder import SpecDecoder
from tokenbus_worker.sampling.logprobs import Scores
from tokenbus_worker.sampling.sampler import Sampler

SCORED_ROWS = 128  # of a prompt at a time, since each has logits for the whole vocabulary


class ModelRunner:
    def __init__(self, loader: WeightLoader, model: Model, batch_size: int, settings: SharedSettings) -> None:
        self._device, self._model = loader.device, model
        self.slots = SlotTable(loader.device, batch_size, loader.max_seq_len)
        self.sampler = Sampler(loader, self.slots, model.vocab_size, settings)
        self.graphs = [
            GraphRunner(loader.backend, self.slots, model)
        ]  # and a draft model's, which computes every row too
        self.matchers: GrammarCompiler | None = None
        self.speculation: SpecDecoder | None = None

    def allocate(self, blocks: int, states: int = 0, host_blocks: int = 0) -> CacheTensors:
        """That many for the scheduler to give out, and a spare block and state for padding rows."""
        memory = CacheTensors()
        for graphs in self.graphs:
            graphs.clear()
            memory += graphs.model.allocate(blocks + 1, states + 1)
        self.slots.tables[self.slots.padding_slot], self.slots.states[self.slots.padding_slot] = blocks, states
        self._copies = BlockCopier(self._device, memory, host_blocks)
        return memory

    def capture(self, sizes: list[int]) -> None:
        for graphs in self.graphs:
            graphs.capture(sizes)

    def clear(self, ranks_change: bool = False) -> None:
        self.slots.clear()
        if self.speculation:
            self.speculation.clear()
        for graphs in self.graphs if ranks_change else ():
            graphs.clear()  # they hold the old meeting's collectives

    def launch(self, step: Step) -> InFlightStep:
        flight, logits = self.compute(step)
        if logits is None:
            tokens = self.slots.tokens[0, :0]
        else:
            tokens, flight.scores = self.sampler.choose(logits, flight.sequences, flight.slots, flight.positions)
        flight.tokens = self._device.download(tokens)
        if self.speculation:
            self.speculation.watch(flight)
        return flight

    def compute(self, step: Step) -> tuple[InFlightStep, Tensor | None]:
        """Run the model. The logits have a row for each token that the flight is due."""
        drafts = self._prepare(step)
        # A stopped sequence's last row is computed all the same: ranks learn of a stop at different times.
        sequences = list(map(self.slots.sequences.__getitem__, step.sequence_ids))
        slots, counts = np.array([sequence.slot for sequence in sequences]), np.array(step.num_scheduled_tokens)
        computed = self.slots.computed[slots]
        due = (computed + counts >= self.slots.given[slots]).astype(np.int64)  # tokens, of each sequence
        if drafts:
            more = np.array([len(drafts.get(each, ())) for each in step.sequence_ids])
            counts, due = counts + more, due + more
        ends = self.slots.computed[slots] = computed + counts
        owners = np.arange(len(due)).repeat(due)
        behind = due.cumsum()[owners] - 1 - np.arange(len(owners))  # each row's distance from its sequence's last
        flight = InFlightStep(
            step.number, [sequences[each] for each in owners], slots[owners], ends[owners] - behind, drafts
        )

        if len(owners) == counts.sum() and self.graphs[0].covers(len(owners)):  # drafts too, as rows of their own
            return flight, self._model.logits(self._forward(flight.slots, flight.positions - 1, np.ones_like(owners)))
        hidden = self._forward(slots, computed, counts)
        for index, sequence in enumerate(sequences):
            if sequence.scores_prompt:
                own = hidden[counts[:index].sum() :][: counts[index]]
                flight.prompt_scores += self._score_prompt(sequence, own, int(computed[index]))
        if not len(owners):
            return flight, None
        if len(owners) < len(hidden):
            hidden = hidden.index_select(0, self._device.upload(counts.cumsum()[owners] - 1 - behind))
        return flight, self._model.logits(hidden)

    def _prepare(self, step: Step) -> dict[int, list[int]]:
        """Take in the step's changes. Returns the drafts, by sequence, which are then in their slots."""
        if self.speculation:
            self.speculation.catch_up(step)
        for join, sequence in zip(step.new_sequences, self.slots.apply(step), strict=True):
            if join.grammar and self.matchers:
                sequence.grammar = GrammarState(self.matchers.new_matcher(join.grammar), join.num_prompt_tokens)
            self.sampler.add_sequence(sequence)
        self._copies.apply(step)
        return self.speculation.draft(step) if self.speculation else {}

    def _forward(self, slots: Ints, computed: Ints, counts: Ints) -> Tensor:
        for graphs in self.graphs[1:]:  # first, since all graphs share their memory
            graphs.run(slots, computed, counts)
        return self.graphs[0].run(slots, computed, counts)

    def _score_prompt(self, sequence: Sequence, hidden: Tensor, first: int) -> list[tuple[Sequence, Scores]]:
        """The row at each position from `first` on scores the prompt's next token."""
        following, scores = self.slots.tokens[sequence.slot, first + 1 : sequence.prompt_length][: len(hidden)], []
        for start in range(0, len(following), SCORED_ROWS):
            chosen = following[start : start + SCORED_ROWS]
            logprobs = self._model.logits(hidden[start : start + len(chosen)]).log_softmax(1)
            tops = [sequence.sampling.logprobs or 0] * len(chosen)
            scores.append((sequence, Scores(logprobs, chosen, tops, self._device)))
        return scores
