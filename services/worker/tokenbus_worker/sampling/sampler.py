"""Sampling: from logits to token ids and their logprobs, with every sequence's own parameters."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tokenbus_common.settings import SharedSettings
from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.batching.slots import Sequence, SlotTable
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.sampling.logprobs import PendingLogprobs, log_softmax
from tokenbus_worker.sampling.processors import build_logits_processors
from tokenbus_worker.sampling.processors.interface import LogitsRow
from tokenbus_worker.sampling.tensors import TEMPERATURE_COLUMN, UNIFORM_COLUMN, SamplingTensors

NO_LOGPROBS = -1


@dataclass(frozen=True)
class SamplerOutput:
    token_ids: Tensor  # [num_rows], on the device
    logprob_rows: list[int]  # the rows whose sequences asked for logprobs
    logprobs: PendingLogprobs | None  # of `logprob_rows`


class Sampler:
    def __init__(self, loader: WeightLoader, slot_table: SlotTable, vocab_size: int, settings: SharedSettings) -> None:
        self._device = loader.device
        self._backend = loader.backend
        self._parallel_group = loader.parallel_group
        self._slot_table = slot_table
        self.configure(settings)
        # These three are indexed by slot.
        self.tensors = SamplingTensors(slot_table.num_slots, vocab_size)
        self._uses_processor = np.zeros((slot_table.num_slots, len(self._processors)), bool)
        self._num_top_logprobs = np.full(slot_table.num_slots, NO_LOGPROBS)

    def configure(self, settings: SharedSettings) -> None:
        """Take the scheduler's settings. No sequence may be running."""
        self._processors = build_logits_processors(settings, self._device, self._backend)

    def add_sequence(self, sequence: Sequence) -> None:
        sampling = sequence.sampling
        self.tensors.add_sequence(sequence.slot, sampling)
        for index, processor in enumerate(self._processors):
            applies = processor.applies_to(sequence)
            self._uses_processor[sequence.slot, index] = applies
            if applies:
                processor.add_sequence(sequence)
        self._num_top_logprobs[sequence.slot] = NO_LOGPROBS if sampling.logprobs is None else sampling.logprobs
        sequence.has_processors = bool(self._uses_processor[sequence.slot].any())
        sequence.needs_logits = sampling.logprobs is not None or sequence.has_processors

    def sample(self, logits: Tensor, sequences: list[Sequence], slots: Ints, positions: Ints) -> SamplerOutput:
        """Sample a token from every row of `logits`. The other arguments have an entry for every row.

        Logprobs are those of the raw logits, before any logits processor.
        """
        logprob_rows = np.flatnonzero(self._num_top_logprobs[slots] != NO_LOGPROBS)
        if len(logprob_rows) == 0:
            self._apply_processors(logits, sequences, slots, positions)
            return SamplerOutput(self.sample_into_slots(logits, slots, positions), logprob_rows=[], logprobs=None)

        device_rows = self._device.upload(logprob_rows)
        raw_logprobs = log_softmax(logits[device_rows])
        self._apply_processors(logits, sequences, slots, positions)
        token_ids = self.sample_into_slots(logits, slots, positions)
        num_top_logprobs = self._num_top_logprobs[slots[logprob_rows]].tolist()
        logprobs = PendingLogprobs(raw_logprobs, token_ids[device_rows], num_top_logprobs, self._device)
        return SamplerOutput(token_ids, logprob_rows.tolist(), logprobs)

    def sample_into_slots(self, logits: Tensor, slots: Ints, positions: Ints) -> Tensor:
        """Sample with no logits processor, and write the token ids to these positions of these slots."""
        token_ids = self._backend.sample(logits, self._upload_params(slots, positions))
        self._parallel_group.broadcast(token_ids)
        self._slot_table.write_token_ids(slots, positions, token_ids)
        return token_ids

    def _upload_params(self, slots: Ints, positions: Ints) -> Tensor:
        """Where only the device knows a row's position, it picks the row's `uniform` from those of all candidates."""
        host_params = self.tensors.gather(slots, positions)
        params = self._device.upload(host_params)
        rejected = self._slot_table.rejected
        if rejected and host_params[:, TEMPERATURE_COLUMN].any():
            candidates = positions[:, None] - np.arange(rejected.max_count + 1)  # [row, number of rejected tokens]
            uniforms = self._device.upload(self.tensors.uniforms(slots[:, None], candidates))
            num_rejected = rejected.of(self._device.upload(slots)).long()
            params[:, UNIFORM_COLUMN, None] = uniforms.gather(1, num_rejected[:, None])
        return params

    def _apply_processors(self, logits: Tensor, sequences: list[Sequence], slots: Ints, positions: Ints) -> None:
        uses_processor = self._uses_processor[slots]  # [num_rows, num_processors]
        rows_by_processor = {}
        for processor_index in np.flatnonzero(uses_processor.any(axis=0)):
            row_indices = uses_processor[:, processor_index].nonzero()[0].tolist()
            rows = [LogitsRow(index, sequences[index], int(positions[index])) for index in row_indices]
            rows_by_processor[self._processors[processor_index]] = rows
        for processor, rows in rows_by_processor.items():
            processor.prepare(rows)
        for processor, rows in rows_by_processor.items():
            processor.apply(logits, rows, self._slot_table.token_ids)
