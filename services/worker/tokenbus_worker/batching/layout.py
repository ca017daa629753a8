"""The layout of a step: which tokens the forward pass computes, and after which of them a token is sampled."""

from dataclasses import dataclass

import numpy as np

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.batching.slots import Sequence, SlotTable


@dataclass(frozen=True)
class StepLayout:
    """A sequence has no sample in mid-prefill, one otherwise, and one more for every draft token."""

    # These have an entry for every sequence of the step.
    sequences: list[Sequence]
    slots: Ints
    num_computed_tokens: Ints  # before this step
    query_lens: Ints  # the tokens to compute, draft tokens included

    # These have an entry for every sample. The samples of one sequence are adjacent.
    sample_seq_indices: Ints  # into the fields above
    sample_positions: Ints  # of the token to be sampled
    sample_offsets_from_end: Ints  # how far the sample's row lies before the last row of its sequence

    def logits_indices(self) -> Ints:
        """For every sample, the row of the batch whose hidden state gives the logits."""
        last_rows: Ints = self.query_lens.cumsum()[self.sample_seq_indices] - 1
        return last_rows - self.sample_offsets_from_end


def lay_out_step(step: Step, slot_table: SlotTable, draft_token_ids: dict[int, list[int]]) -> StepLayout:
    """Lay the step out, and count its tokens as computed in the slot table. `draft_token_ids` is by sequence id."""
    # A stopped sequence's last row is computed all the same, because ranks learn of a stop at different times.
    sequences = [slot_table.sequences[sequence_id] for sequence_id in step.sequence_ids]
    slots = np.array([sequence.slot for sequence in sequences])
    query_lens = np.array(step.num_scheduled_tokens)
    num_computed_tokens = slot_table.num_computed_tokens[slots]
    is_prefill_done = num_computed_tokens + query_lens >= slot_table.num_initial_tokens[slots]
    num_samples = is_prefill_done.astype(np.int64)
    if draft_token_ids:
        num_draft_tokens = np.array([len(draft_token_ids.get(sequence_id, ())) for sequence_id in step.sequence_ids])
        query_lens = query_lens + num_draft_tokens
        num_samples = num_samples + num_draft_tokens
    seq_lens = num_computed_tokens + query_lens
    slot_table.num_computed_tokens[slots] = seq_lens

    sample_seq_indices = np.arange(len(sequences)).repeat(num_samples)
    last_sample_indices = num_samples.cumsum()[sample_seq_indices] - 1
    sample_offsets_from_end = last_sample_indices - np.arange(len(sample_seq_indices))
    return StepLayout(
        sequences=sequences,
        slots=slots,
        num_computed_tokens=num_computed_tokens,
        query_lens=query_lens,
        sample_seq_indices=sample_seq_indices,
        sample_positions=seq_lens[sample_seq_indices] - sample_offsets_from_end,
        sample_offsets_from_end=sample_offsets_from_end,
    )
