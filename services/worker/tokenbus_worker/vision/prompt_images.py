"""The images of the sequences that are in prefill, and the rows of a step that they fill."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tokenbus_common.images.config import VisionConfig
from tokenbus_common.protocol.images import PromptImage
from tokenbus_common.protocol.steps import Step
from tokenbus_worker.backends.batch import Batch, ImageRows, Ints, TwoWayRows
from tokenbus_worker.batching.layout import StepLayout
from tokenbus_worker.batching.slots import SlotTable, slots_of
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.vision.mrope import NUM_AXES, MRope, rope_offset, rope_positions


@dataclass(frozen=True)
class _EncodedImage:
    positions: Ints  # of its placeholders
    output: Tensor  # a row for each


@dataclass
class _Prompt:
    images: list[PromptImage]
    uncomputed: list[_EncodedImage]


@dataclass(frozen=True)
class _Chunk:
    """The positions of one prompt that a step computes."""

    prompt: _Prompt
    slot: int
    first_row: int  # in the batch
    start: int
    end: int

    def rows_of(self, positions: Ints) -> Ints:
        return positions - self.start + self.first_row


@dataclass(frozen=True)
class _Span:
    """The part of one image that a step computes."""

    slot: int
    positions: Ints
    rows: Ints
    output: Tensor


class PromptImages:
    """`outputs` is the ImageEncoder's own dict."""

    def __init__(
        self, vision: VisionConfig, mrope: MRope | None, outputs: dict[int, Tensor], slots: SlotTable, device: Device
    ) -> None:
        self._vision = vision
        self._mrope = mrope
        self._outputs = outputs
        self._slot_table = slots
        self._device = device
        self._prompts: dict[int, _Prompt] = {}  # by sequence id, until the last image is computed

    def update(self, step: Step) -> None:
        """Call this after the slot table's `update`."""
        for sequence_id in step.removed_ids:
            self._prompts.pop(sequence_id, None)
        for new in step.new_sequences:
            if not new.images:
                continue
            uncomputed = []
            for image, image_id in zip(new.images[len(new.images) - len(new.image_ids) :], new.image_ids, strict=True):
                is_placeholder = np.array(new.token_ids[image.start : image.end]) == self._vision.image_token_id
                uncomputed.append(_EncodedImage(image.start + np.flatnonzero(is_placeholder), self._outputs[image_id]))
            self._prompts[new.sequence_id] = _Prompt(new.images, uncomputed)
        for sequence_id, prompt in list(self._prompts.items()):
            sequence = self._slot_table.sequences[sequence_id]
            position = sequence.num_computed_tokens
            if self._mrope:
                self._slot_table.rope_offsets[sequence.slot] = rope_offset(prompt.images, position)
            prompt.uncomputed = [image for image in prompt.uncomputed if image.positions[-1] >= position]
            if not prompt.uncomputed:
                del self._prompts[sequence_id]

    def clear(self) -> None:
        self._prompts.clear()

    def batch_for(self, layout: StepLayout) -> Batch | None:
        """The step's batch if it computes any token of an image. Otherwise a graph may serve it."""
        spans = self._spans(layout) if self._prompts else []
        if not spans:
            return None
        slots = slots_of(layout.sequences)
        batch = self._build_batch(slots, np.array(layout.num_computed_tokens), np.array(layout.query_lens))
        embeddings, *layer_inputs = self._upload_outputs(spans).unbind(1)
        rows = self._device.upload(np.concatenate([span.rows for span in spans]))
        images = ImageRows(rows, embeddings, layer_inputs, two_way=self._two_way_rows(spans))
        if self._mrope is None:
            return replace(batch, images=images)
        # The device knows the rows' positions best, so the host gives only what the images add to them.
        positions = (batch.positions + batch.rope_offsets)[:, None] + self._device.upload(self._rope_shifts(layout))
        images = replace(images, rope_positions=positions.index_select(1, self._mrope.axes))
        row_indices = torch.arange(batch.num_tokens, dtype=torch.int32, device=self._device.place)
        return replace(batch, images=images, rope_offsets=row_indices - batch.positions)

    def _upload_outputs(self, spans: list[_Span]) -> Tensor:
        """As bytes, since numpy has no bfloat16."""
        outputs = torch.cat([span.output for span in spans])
        return self._device.upload(outputs.view(torch.uint8).numpy()).view(outputs.dtype)

    def _build_batch(self, slots: Ints, starts: Ints, query_lens: Ints, has_empty_seqs: bool = False) -> Batch:
        packed = self._slot_table.build_batch(slots, starts, query_lens)
        return self._slot_table.unpack_batch(packed, int(query_lens.sum()), len(slots), has_empty_seqs)

    def _chunks(self, layout: StepLayout) -> Iterator[_Chunk]:
        first_row = 0
        columns = zip(layout.sequences, layout.num_computed_tokens, layout.query_lens, strict=True)
        for sequence, start, query_len in columns:
            if prompt := self._prompts.get(sequence.id):
                yield _Chunk(prompt, sequence.slot, first_row, start, end=start + query_len)
            first_row += query_len

    def _spans(self, layout: StepLayout) -> list[_Span]:
        spans = []
        for chunk in self._chunks(layout):
            for image in chunk.prompt.uncomputed:
                first, end = np.searchsorted(image.positions, [chunk.start, chunk.end])
                if first < end:
                    positions = image.positions[first:end]
                    spans.append(_Span(chunk.slot, positions, chunk.rows_of(positions), image.output[first:end]))
        return spans

    def _two_way_rows(self, spans: list[_Span]) -> TwoWayRows | None:
        """Such an image has placeholders alone, and the scheduler ends no chunk within it."""
        if not self._vision.two_way_image_tokens:
            return None
        slots, starts, query_lens = np.array([(span.slot, span.positions[0], len(span.rows)) for span in spans]).T
        batch = self._build_batch(slots, starts, query_lens, has_empty_seqs=True)  # which keeps it from being a decode
        return TwoWayRows(batch, in_full_attention=self._vision.family == "gemma3")

    def _rope_shifts(self, layout: StepLayout) -> Ints:
        """[row, axis]: the position on each of M-RoPE's axes, less that which the slot's offset gives."""
        shifts = np.zeros((layout.num_tokens, NUM_AXES), np.int64)
        for chunk in self._chunks(layout):
            positions = np.arange(chunk.start, chunk.end)
            plain_positions = positions + self._slot_table.rope_offsets[chunk.slot]
            shifts[chunk.rows_of(positions)] = rope_positions(chunk.prompt.images, positions) - plain_positions[:, None]
        return shifts
