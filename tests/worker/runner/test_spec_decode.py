"""When drafting makes a step wait for the one before it."""

from types import SimpleNamespace

import pytest

from tokenbus_worker.runner.spec_decode.decoder import SpecDecoder


def step(drafts, count=1, joins=()):
    return SimpleNamespace(max_draft_tokens=drafts, num_scheduled_tokens=[count], new_sequences=joins, removed_ids=[])


class Unfinished:
    def __init__(self, drafts):
        self.drafts, self.sequences, self.waited = drafts, [SimpleNamespace(id=0)], False

    def done(self):
        return False

    @property
    def valid(self):
        self.waited = True
        return {0: 7}


@pytest.mark.parametrize(
    ("grammar", "misses", "count", "waits"),
    [(None, 0, 1, True), (None, 1, 1, True), (None, 2, 1, False), ("start: /a+/", 0, 1, False), (None, 0, 8, False)],
)
def test_a_step_waits_only_if_a_sequence_may_draft(grammar, misses, count, waits):
    slots = SimpleNamespace(sequences={0: SimpleNamespace(slot=0)}, computed=[0])
    speculation = SpecDecoder(None, slots, None, rows=8)
    speculation.catch_up(step({}, joins=[SimpleNamespace(sequence_id=0, token_ids=[1], grammar=grammar)]))
    for _ in range(misses):
        speculation.watch(Unfinished({0: [9]}))
        speculation.catch_up(step({}))
    speculation.watch(flight := Unfinished({}))
    speculation.catch_up(step({0: 4}, count))
    assert flight.waited == waits
