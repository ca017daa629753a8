"""The model runner, which takes a step from the scheduler through the forward pass and sampling."""

import numpy as np
from torch import Tensor

from tokenbus_common.protocol.steps import Step
from tokenbus_common.settings import SharedSettings
from tokenbus_common.text.grammars.compiler import GrammarCompiler
from tokenbus_worker.backends.batch import Batch, Ints
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.batching.block_copier import BlockCopier
from tokenbus_worker.batching.grammar_state import GrammarState
from tokenbus_worker.batching.graphs import GraphRunner, GraphSizes
from tokenbus_worker.batching.layout import StepLayout, lay_out_step
from tokenbus_worker.batching.slots import Sequence, SlotTable, slots_of
from tokenbus_worker.devices.interface import Download
from tokenbus_worker.layers.interface import CacheSizes, CacheTensors
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.interface import Model
from tokenbus_worker.runner.in_flight import NO_DRAFTS, InFlightStep, PromptLogprobsChunk
from tokenbus_worker.runner.sampling_graphs import SamplingGraphs
from tokenbus_worker.runner.spec_decode.async_decoder import AsyncSpecDecoder
from tokenbus_worker.runner.spec_decode.decoder import SpecDecoder
from tokenbus_worker.sampling.logprobs import PendingLogprobs, log_softmax
from tokenbus_worker.sampling.sampler import Sampler
from tokenbus_worker.vision.prompt_images import PromptImages

PROMPT_LOGPROBS_CHUNK_SIZE = 128  # limits memory, since every token of a chunk has logits for the whole vocabulary


class ModelRunner:
    """Call `allocate_cache`, then `capture_graphs`, then `launch` for every step in order."""

    def __init__(self, loader: WeightLoader, model: Model, max_batch_size: int, settings: SharedSettings) -> None:
        self._device = loader.device
        self._backend = loader.backend
        self._model = model
        self.slot_table = SlotTable(loader.device, num_slots=max_batch_size, max_seq_len=loader.max_seq_len)
        self.sampler = Sampler(loader, self.slot_table, model.vocab_size, settings)
        self.grammar_compiler: GrammarCompiler | None = None
        self.spec_decoder: SpecDecoder | AsyncSpecDecoder | None = None
        self.images: PromptImages | None = None
        self._target_runner = GraphRunner(loader.backend, self.slot_table, model)
        self._draft_runner: GraphRunner | None = None
        self._sampling_graphs: SamplingGraphs | None = None
        self._previous_step: InFlightStep | None = None

    def add_draft_model(self, model: Model) -> GraphRunner:
        """The draft model computes every token that the target model does, which keeps its KV cache complete."""
        self._draft_runner = GraphRunner(self._backend, self.slot_table, model)
        return self._draft_runner

    def allocate_cache(self, sizes: CacheSizes, num_host_blocks: int = 0) -> CacheTensors:
        """Allocate what the scheduler may give out, and one extra block and state slot for padding rows."""
        self.clear_graphs()
        with_padding = CacheSizes(sizes.num_blocks + 1, sizes.num_window_blocks + 1, sizes.num_state_slots + 1)
        cache = CacheTensors()
        for graph_runner in self._graph_runners():
            cache += graph_runner.model.allocate(with_padding)
        padding_slot = self.slot_table.padding_slot
        self.slot_table.block_tables[padding_slot] = sizes.num_blocks
        self.slot_table.window_block_tables[padding_slot] = sizes.num_window_blocks
        self.slot_table.state_slots[padding_slot] = sizes.num_state_slots
        self.block_copier = BlockCopier(self._device, cache, num_host_blocks)
        return cache

    def capture_graphs(self, sizes: GraphSizes) -> None:
        for graph_runner in self._graph_runners():
            graph_runner.capture(sizes)
        # A sampling graph does not hold the draft model, whose KV cache needs every token too.
        fits_in_one_graph = self._model.has_capturable_logits and self._draft_runner is None
        samples_on_host = not self._device.is_asynchronous
        # With several CPU ranks `sizes` is empty, so no graph needs to gather logits or broadcast tokens.
        if sizes.decode and fits_in_one_graph and samples_on_host and isinstance(self._backend, CpuBackend):
            self._sampling_graphs = SamplingGraphs(self._backend, self.slot_table, self._model, self.sampler.tensors)

    def clear_graphs(self) -> None:
        self._sampling_graphs = None
        for graph_runner in self._graph_runners():
            graph_runner.clear()

    def clear_sequences(self) -> None:
        self.slot_table.clear()
        self._previous_step = None
        if self.spec_decoder:
            self.spec_decoder.clear()
        if self.images:
            self.images.clear()

    def launch(self, step: Step) -> InFlightStep:
        """Queue all of the step's work on the device. Only a watermark may leave an asynchronous device idle."""
        layout, in_flight = self._prepare(step)
        needs_logits = any(sequence.needs_logits for sequence in in_flight.sequences)
        if self._sampling_graphs and layout.samples_every_token and not needs_logits and not layout.image_batch:
            token_ids = self._sampling_graphs.decode(in_flight.sequences, in_flight.positions)
            in_flight.token_ids = Download.finished(token_ids)
            self._follow_previous_step(in_flight)
        else:
            logits = self._compute_logits(layout, in_flight)
            self._follow_previous_step(in_flight)
            if isinstance(self.spec_decoder, AsyncSpecDecoder):
                self.spec_decoder.before_sampling(in_flight)
            self._sample(logits, in_flight)
        if self.spec_decoder:
            self.spec_decoder.track(in_flight)
        return in_flight

    def launch_copies(self, step: Step) -> Download:
        """For a step with no batch. The download is empty, and tells when the step is done."""
        self.block_copier.copy(step)
        return self._device.download(self.slot_table.token_ids[0, :0])

    def compute(self, step: Step) -> Tensor | None:
        """The logits of the tokens that `launch` would sample, or None if there are none."""
        layout, in_flight = self._prepare(step)
        return self._compute_logits(layout, in_flight)

    def _prepare(self, step: Step) -> tuple[StepLayout, InFlightStep]:
        self._update_states(step)
        drafts = self.spec_decoder.propose(step) if self.spec_decoder else NO_DRAFTS
        layout = lay_out_step(step, self.slot_table, drafts.lens)
        if self.images:
            layout.image_batch = self.images.batch_for(layout)
        in_flight = InFlightStep(
            number=step.number,
            sequences=layout.sample_sequences,
            positions=layout.sample_positions,
            drafts=drafts,
        )
        return layout, in_flight

    def _compute_logits(self, layout: StepLayout, in_flight: InFlightStep) -> Tensor | None:
        """A row for every token to be sampled, or None if there is none."""
        is_decode = layout.samples_every_token and not layout.image_batch
        if is_decode and self._target_runner.has_decode_graph(len(in_flight.sequences)):
            return self._compute_decode(in_flight)
        return self._compute_mixed(layout, in_flight)

    def _follow_previous_step(self, in_flight: InFlightStep) -> None:
        """A bitmask depends on the previous step's token. With this forward pass queued, that wait leaves no gap."""
        if self._previous_step:
            self._previous_step.advance_grammars()
        self._previous_step = in_flight

    def _sample(self, logits: Tensor | None, in_flight: InFlightStep) -> None:
        if logits is None:
            token_ids = self.slot_table.token_ids[0, :0]  # empty, but its download tells when the step is done
        else:
            sequences = in_flight.sequences
            output = self.sampler.sample(logits, sequences, slots_of(sequences), np.array(in_flight.positions))
            token_ids = output.token_ids
            in_flight.logprob_rows = output.logprob_rows
            in_flight.logprobs = output.logprobs
        in_flight.token_ids = self._device.download(token_ids)

    def _update_states(self, step: Step) -> None:
        """Apply what has changed since the last step: sequences, block tables, swaps and state copies."""
        if self.spec_decoder:
            self.spec_decoder.update(step)
        added = self.slot_table.update(step)
        for new, sequence in zip(step.new_sequences, added, strict=True):
            if new.grammar and self.grammar_compiler:
                matcher = self.grammar_compiler.new_matcher(new.grammar)
                vocab_size = self.grammar_compiler.vocab_size
                sequence.grammar = GrammarState(matcher, vocab_size, position=new.num_prompt_tokens)
                sequence.grammar.advance(new.token_ids[new.num_prompt_tokens :])
            self.sampler.add_sequence(sequence)
        if self.images:
            self.images.update(step)
        self.block_copier.copy(step)

    def _compute_decode(self, in_flight: InFlightStep) -> Tensor:
        """Every token runs as a sequence of its own, draft tokens too, which is the shape of a decode graph."""
        slots = slots_of(in_flight.sequences)
        num_computed_tokens = np.array(in_flight.positions) - 1
        return self._model.logits(self._forward(slots, num_computed_tokens, query_lens=np.ones_like(slots)))

    def _compute_mixed(self, layout: StepLayout, in_flight: InFlightStep) -> Tensor | None:
        """Any mix of prefill and decode. Prompt logprobs go into `in_flight`."""
        slots = slots_of(layout.sequences)
        num_computed_tokens = np.array(layout.num_computed_tokens)
        hidden_states = self._forward(slots, num_computed_tokens, np.array(layout.query_lens), layout.image_batch)
        for index, sequence in enumerate(layout.sequences):
            if sequence.wants_prompt_logprobs:
                first_row = sum(layout.query_lens[:index])
                sequence_states = hidden_states[first_row : first_row + layout.query_lens[index]]
                first_position = layout.num_computed_tokens[index]
                in_flight.prompt_logprobs += self._prompt_logprobs(sequence, sequence_states, first_position)

        num_samples = len(in_flight.sequences)
        if num_samples == 0:
            return None
        if num_samples < len(hidden_states):
            hidden_states = hidden_states.index_select(0, self._device.upload(np.array(layout.logits_indices)))
        return self._model.logits(hidden_states)

    def _forward(
        self, slots: Ints, num_computed_tokens: Ints, query_lens: Ints, image_batch: Batch | None = None
    ) -> Tensor:
        # All graphs share their memory, so the draft model would overwrite the result if it ran second.
        if self._draft_runner:
            self._draft_runner.forward(slots, num_computed_tokens, query_lens)
        if image_batch:
            return self._model(image_batch)
        return self._target_runner.forward(slots, num_computed_tokens, query_lens)

    def _prompt_logprobs(
        self, sequence: Sequence, hidden_states: Tensor, first_position: int
    ) -> list[PromptLogprobsChunk]:
        """The hidden state at a position gives the logprob of the prompt's next token."""
        rest_of_prompt = self.slot_table.token_ids[sequence.slot, first_position + 1 : sequence.num_prompt_tokens]
        next_token_ids = rest_of_prompt[: len(hidden_states)]
        chunks = []
        for start in range(0, len(next_token_ids), PROMPT_LOGPROBS_CHUNK_SIZE):
            token_ids = next_token_ids[start : start + PROMPT_LOGPROBS_CHUNK_SIZE]
            logprobs = log_softmax(self._model.logits(hidden_states[start : start + len(token_ids)]))
            num_top_logprobs = [sequence.sampling.logprobs or 0] * len(token_ids)
            pending = PendingLogprobs(logprobs, token_ids, num_top_logprobs, self._device)
            chunks.append(PromptLogprobsChunk(sequence.id, pending))
        return chunks

    def _graph_runners(self) -> list[GraphRunner]:
        if self._draft_runner:
            return [self._target_runner, self._draft_runner]
        return [self._target_runner]
