"""Speculative decoding with drafts on the host. Only tokens decide their lengths, so all ranks decide alike."""

from dataclasses import dataclass, field

import numpy as np

from tokenbus_common.protocol.steps import Step
from tokenbus_worker.runner.in_flight import NO_DRAFTS, Drafts, InFlightStep
from tokenbus_worker.runner.spec_decode.draft_length import DraftLength
from tokenbus_worker.runner.spec_decode.drafter import Drafter, DraftRequest
from tokenbus_worker.runner.spec_decode.interface import BaseSpecDecoder


@dataclass
class _DraftState:
    """One sequence's tokens, and how well its drafts have done."""

    context: str  # as in `DraftRequest`
    length: DraftLength = field(default_factory=DraftLength)


class SpecDecoder(BaseSpecDecoder[Drafter]):
    def clear(self) -> None:
        super().clear()
        self._states: dict[int, _DraftState] = {}  # by sequence id

    def update(self, step: Step) -> None:
        while self._unread_steps and self._should_read_before(step):
            self._read_result(self._unread_steps.popleft())
        for sequence_id in step.removed_ids:
            self._states.pop(sequence_id, None)
        for new in step.new_sequences:
            self._states[new.sequence_id] = _DraftState(context="".join(map(chr, new.token_ids)))

    def propose(self, step: Step) -> Drafts:
        token_budget = self.max_step_tokens - sum(step.num_scheduled_tokens)
        if token_budget <= 0:
            return NO_DRAFTS
        requests = self._collect_requests(step)
        if not requests:
            return NO_DRAFTS
        request_list = list(requests.values())
        drafts = self._drafter(request_list, token_budget)
        drafts = [self._fit_to_grammar(sequence_id, draft) for sequence_id, draft in zip(requests, drafts, strict=True)]
        self._write_drafts(request_list, drafts)
        lens = {sequence_id: len(draft) for sequence_id, draft in zip(requests, drafts, strict=True) if draft}
        return Drafts(lens, lambda: [draft for draft in drafts if draft]) if lens else NO_DRAFTS

    def _collect_requests(self, step: Step) -> dict[int, DraftRequest]:
        """By sequence id."""
        requests = {}
        for sequence_id, num_lookahead_tokens in step.num_lookahead_tokens.items():
            state = self._states[sequence_id]
            if max_tokens := state.length.take(min(num_lookahead_tokens, self._max_draft_tokens)):
                slot = self._slot_table.sequences[sequence_id].slot
                requests[sequence_id] = DraftRequest(slot, state.context, max_tokens)
        return requests

    def _fit_to_grammar(self, sequence_id: int, draft: list[int]) -> list[int]:
        """Cut the draft at the first token that the sequence's grammar forbids, since that cannot be accepted."""
        grammar = self._slot_table.sequences[sequence_id].grammar
        if grammar is None or not draft:
            return draft
        allowed = grammar.set_draft(draft)
        if not allowed:
            self._states[sequence_id].length.adapt(num_drafted=len(draft), num_accepted=0)
        return allowed

    def _write_drafts(self, requests: list[DraftRequest], drafts: list[list[int]]) -> None:
        writes = []
        for request, draft in zip(requests, drafts, strict=True):
            for position, token_id in enumerate(draft, start=len(request.context)):
                writes.append((request.slot, position, token_id))
        if writes:
            slots, positions, token_ids = np.array(writes).T
            self._slot_table.write_token_ids(slots, positions, self._device.upload(token_ids.astype(np.int32)))

    def _should_read_before(self, step: Step) -> bool:
        """Reading a result waits for the device, so an unfinished step is read only if `step` depends on it."""
        if self._unread_steps[-1].drafts.lens:  # a sequence continues from its first rejected draft token
            return True
        if self._may_draft(step):  # a draft follows from the latest tokens
            return True
        return self._unread_steps[0].done()

    def _may_draft(self, step: Step) -> bool:
        """The same on all ranks: a backoff is set in `propose` or by a step with drafts, which the next step reads."""
        if sum(step.num_scheduled_tokens) >= self.max_step_tokens:
            return False
        states = map(self._states.get, step.num_lookahead_tokens)
        return any(state is not None and state.length.backoff_steps == 0 for state in states)

    def _read_result(self, in_flight: InFlightStep) -> None:
        in_flight.advance_grammars()
        for row, token_id in in_flight.accepted_token_ids.items():
            if state := self._states.get(in_flight.sequences[row].id):
                state.context += chr(token_id)

        for sequence_id, draft_len in in_flight.drafts.lens.items():
            num_accepted = in_flight.num_accepted_draft_tokens[sequence_id]
            self._states[sequence_id].length.adapt(num_drafted=draft_len, num_accepted=num_accepted)
            self._slot_table.sequences[sequence_id].num_computed_tokens -= draft_len - num_accepted
