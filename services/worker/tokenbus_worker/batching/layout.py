"""The layout of a step: which tokens the forward pass computes, and after which of them a token is sampled."""

from dataclasses import dataclass, field

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.backends.batch import Batch
from tokenbus_worker.batching.slots import Sequence, SlotTable


@dataclass
class StepLayout:
    """A sequence has no sample in mid-prefill, one otherwise, and one more for every draft token."""

    num_tokens: int = 0

    # These have an entry for every sequence of the step.
    sequences: list[Sequence] = field(default_factory=list)
    num_computed_tokens: list[int] = field(default_factory=list)  # before this step
    query_lens: list[int] = field(default_factory=list)  # the tokens to compute, draft tokens included

    # These have an entry for every sample. The samples of one sequence are adjacent.
    sample_sequences: list[Sequence] = field(default_factory=list)
    sample_positions: list[int] = field(default_factory=list)  # of the token to be sampled
    logits_indices: list[int] = field(default_factory=list)  # the row of the batch whose hidden state gives the logits

    image_batch: Batch | None = None  # for a step that computes tokens of an image

    @property
    def samples_every_token(self) -> bool:
        return len(self.sample_sequences) == self.num_tokens


def lay_out_step(step: Step, slot_table: SlotTable, draft_lens: dict[int, int]) -> StepLayout:
    """Lay the step out, and count its tokens as computed in its sequences. `draft_lens` is by sequence id."""
    layout = StepLayout()
    # A stopped sequence's last row is computed all the same, because ranks learn of a stop at different times.
    for sequence_id, num_scheduled_tokens in zip(step.sequence_ids, step.num_scheduled_tokens, strict=True):
        sequence = slot_table.sequences[sequence_id]
        num_draft_tokens = draft_lens.get(sequence_id, 0)
        query_len = num_scheduled_tokens + num_draft_tokens
        layout.sequences.append(sequence)
        layout.num_computed_tokens.append(sequence.num_computed_tokens)
        layout.query_lens.append(query_len)
        layout.num_tokens += query_len
        sequence.num_computed_tokens += query_len
        if sequence.num_computed_tokens < sequence.num_initial_tokens:
            continue
        for offset_from_end in range(num_draft_tokens, -1, -1):
            layout.sample_sequences.append(sequence)
            layout.sample_positions.append(sequence.num_computed_tokens - offset_from_end)
            layout.logits_indices.append(layout.num_tokens - 1 - offset_from_end)
    return layout
