"""When speculative decoding with drafts on the host makes a step wait for the result of the step before."""

from types import SimpleNamespace

import pytest

from tokenbus_worker.runner.in_flight import Drafts
from tokenbus_worker.runner.spec_decode.decoder import SpecDecoder

MAX_STEP_TOKENS = 8


def fake_step(num_lookahead_tokens=None, num_tokens=1, new_sequences=()):
    return SimpleNamespace(
        num_lookahead_tokens=num_lookahead_tokens or {},
        num_scheduled_tokens=[num_tokens],
        new_sequences=new_sequences,
        removed_ids=[],
    )


class UnfinishedStep:
    """An `InFlightStep` of sequence 0 that notes whether anyone waits for it. It rejects every draft."""

    def __init__(self, draft_lens):
        self.drafts = Drafts(draft_lens, wait_token_ids=None)
        self.num_accepted_draft_tokens = dict.fromkeys(draft_lens, 0)
        self.sequences = [SimpleNamespace(id=0)]
        self.was_waited_for = False

    def done(self):
        return False

    def advance_grammars(self):
        pass

    @property
    def accepted_token_ids(self):
        self.was_waited_for = True
        return {0: 7}


@pytest.mark.parametrize(
    ("num_misses", "num_tokens", "should_wait"),
    [
        pytest.param(0, 1, True, id="drafting"),
        pytest.param(1, 1, True, id="drafting after one miss"),
        pytest.param(2, 1, False, id="backing off"),
        pytest.param(0, MAX_STEP_TOKENS, False, id="in a full step"),
    ],
)
def test_a_step_waits_only_if_a_sequence_may_draft(num_misses, num_tokens, should_wait):
    slot_table = SimpleNamespace(sequences={0: SimpleNamespace(slot=0, num_computed_tokens=0)})
    decoder = SpecDecoder(
        device=None, slot_table=slot_table, drafter=None, max_draft_tokens=4, max_step_tokens=MAX_STEP_TOKENS
    )
    decoder.update(fake_step(new_sequences=[SimpleNamespace(sequence_id=0, token_ids=[1])]))
    for _ in range(num_misses):
        decoder.track(UnfinishedStep(draft_lens={0: 1}))
        decoder.update(fake_step())

    previous_step = UnfinishedStep(draft_lens={})
    decoder.track(previous_step)
    decoder.update(fake_step(num_lookahead_tokens={0: 4}, num_tokens=num_tokens))
    assert previous_step.was_waited_for == should_wait
