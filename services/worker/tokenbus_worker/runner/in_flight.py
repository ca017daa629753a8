"""A step that the device is working on, and the result that it becomes."""

from dataclasses import dataclass, field
from functools import cached_property

from tokenbus_common.protocol.steps import StepResult
from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.batching.slots import Sequence
from tokenbus_worker.devices.interface import Download
from tokenbus_worker.sampling.logprobs import Scores


@dataclass
class InFlightStep:
    number: int
    sequences: list[Sequence]  # with these two, a row for each token that is sampled
    slots: Ints
    positions: Ints
    drafts: dict[int, list[int]]  # by sequence, which has a further row after each
    tokens: Download = field(init=False)
    scores: tuple[list[int], Scores] | None = None  # with their rows
    prompt_scores: list[tuple[Sequence, Scores]] = field(default_factory=list)

    def done(self) -> bool:
        return self.tokens.done()

    @cached_property
    def valid(self) -> dict[int, int]:
        """The tokens that stand, by row: a sequence's first, and each after a draft that equals the sample."""
        tokens = self.tokens.wait()
        valid, row = dict(enumerate(tokens)), 0
        while self.drafts and row < len(tokens):
            draft = self.drafts.get(self.sequences[row].id, [])
            accepted = next((index for index, token in enumerate(draft) if token != tokens[row + index]), len(draft))
            for index in range(accepted, len(draft)):
                del valid[row + 1 + index]
            row += 1 + len(draft)
        return valid

    def wait_result(self) -> StepResult:
        drafted = {sequence: len(draft) for sequence, draft in self.drafts.items()}
        result = StepResult(number=self.number, sequence_ids=[], token_ids=[], stopped_ids=[], num_draft_tokens=drafted)
        scores = dict(zip(self.scores[0], self.scores[1].wait(), strict=True)) if self.scores else {}
        for row, token in self.valid.items():
            sequence = self.sequences[row]
            if sequence.stopped:
                continue  # this row was launched before the host saw its stop token
            if (guide := sequence.grammar) and guide.failed_at == self.positions[row]:
                sequence.stopped, result.failures[sequence.id] = True, guide.failure
                continue
            if row in scores:
                result.logprobs[len(result.token_ids)] = scores[row]
            result.sequence_ids.append(sequence.id)
            result.token_ids.append(token)
            if token in sequence.stop_tokens:
                sequence.stopped = True
                result.stopped_ids.append(sequence.id)
        for sequence, prompt_scores in self.prompt_scores:
            result.prompt_logprobs.setdefault(sequence.id, []).extend(prompt_scores.wait())
        return result
