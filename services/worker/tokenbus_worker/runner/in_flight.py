"""A step that the device is working on, and the `StepResult` that the step becomes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from tokenbus_common.protocol.records import Logprobs
from tokenbus_common.protocol.steps import StepResult
from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Download
from tokenbus_worker.sampling.logprobs import PendingLogprobs


@dataclass(frozen=True)
class PromptLogprobsChunk:
    sequence_id: int
    logprobs: PendingLogprobs


@dataclass(frozen=True)
class Drafts:
    """A step's draft tokens, which may still be on the device."""

    lens: dict[int, int]  # by sequence id, for the sequences that have a draft
    wait_token_ids: Callable[[], list[list[int]]]  # in the order of `lens`


NO_DRAFTS = Drafts(lens={}, wait_token_ids=list)


@dataclass
class InFlightStep:
    """A row is one sampled token. A sequence with draft tokens has one more row for each, right after its first."""

    number: int
    sequences: list[Sequence]  # by row
    positions: list[int]  # by row; exact for a sequence with logits processors, and otherwise see `SlotTable`
    drafts: Drafts
    pending_grammar_rows: list[int] = field(init=False)  # whose tokens their grammars have yet to consume
    token_ids: Download = field(init=False)  # by row
    logprob_rows: list[int] = field(default_factory=list)
    logprobs: PendingLogprobs | None = None  # of `logprob_rows`
    prompt_logprobs: list[PromptLogprobsChunk] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.pending_grammar_rows = [row for row, sequence in enumerate(self.sequences) if sequence.grammar]

    def done(self) -> bool:
        return self.token_ids.done()

    @cached_property
    def num_accepted_draft_tokens(self) -> dict[int, int]:
        """By the id of a sequence that has a draft. Waits for the device."""
        token_ids = self.token_ids.wait()
        counts = {}
        for sequence_id, draft in zip(self.drafts.lens, self.drafts.wait_token_ids(), strict=True):
            first_row = self._first_rows[sequence_id]
            num_accepted = 0
            while num_accepted < len(draft) and draft[num_accepted] == token_ids[first_row + num_accepted]:
                num_accepted += 1
            counts[sequence_id] = num_accepted
        return counts

    @cached_property
    def accepted_token_ids(self) -> dict[int, int]:
        """The sampled tokens by row, without those that follow a rejected draft token. Waits for the device."""
        accepted = dict(enumerate(self.token_ids.wait()))
        for sequence_id, draft_len in self.drafts.lens.items():
            for offset in range(self.num_accepted_draft_tokens[sequence_id], draft_len):
                del accepted[self._first_rows[sequence_id] + 1 + offset]
        return accepted

    def advance_grammars(self) -> None:
        """Give each grammar its accepted tokens, once. Waits for the device if a row has a grammar."""
        if not self.pending_grammar_rows:
            return
        token_ids_by_grammar = defaultdict(list)
        for row in self.pending_grammar_rows:
            grammar = self.sequences[row].grammar
            assert grammar
            if row in self.accepted_token_ids:
                token_ids_by_grammar[grammar].append(self.accepted_token_ids[row])
        for grammar, token_ids in token_ids_by_grammar.items():
            grammar.advance(token_ids)
        self.pending_grammar_rows = []

    def wait_result(self) -> StepResult:
        result = StepResult(number=self.number, sequence_ids=[], token_ids=[], stopped_ids=[])
        self.add_to_result(result)
        return result

    def add_to_result(self, result: StepResult) -> None:
        """Append this step's rows to those that the result has. Waits for the device."""
        for sequence_id, draft_len in self.drafts.lens.items():
            result.num_draft_tokens[sequence_id] = result.num_draft_tokens.get(sequence_id, 0) + draft_len
        logprobs_by_row = self._wait_logprobs()
        for row, token_id in self.accepted_token_ids.items():
            sequence = self.sequences[row]
            if sequence.stopped:
                continue  # this row was launched before the host saw the sequence's stop token
            grammar = sequence.grammar
            if grammar and grammar.failed_position == self.positions[row]:
                sequence.stopped = True
                result.failures[sequence.id] = grammar.error_message
                continue
            if row in logprobs_by_row:
                result.logprobs[len(result.token_ids)] = logprobs_by_row[row]
            result.sequence_ids.append(sequence.id)
            result.token_ids.append(token_id)
            if token_id in sequence.stop_token_ids:
                sequence.stopped = True
                result.stopped_ids.append(sequence.id)
        for chunk in self.prompt_logprobs:
            result.prompt_logprobs.setdefault(chunk.sequence_id, []).extend(chunk.logprobs.wait())

    @cached_property
    def _first_rows(self) -> dict[int, int]:
        """By sequence id."""
        first_rows: dict[int, int] = {}
        for row, sequence in enumerate(self.sequences):
            first_rows.setdefault(sequence.id, row)
        return first_rows

    def _wait_logprobs(self) -> dict[int, Logprobs]:
        if self.logprobs is None:
            return {}
        return dict(zip(self.logprob_rows, self.logprobs.wait(), strict=True))
