"""A step that the device is working on, and the result that it becomes."""

from dataclasses import dataclass, field

from tokenbus_common.messages import StepResult
from tokenbus_worker.batch import Ints
from tokenbus_worker.devices.interface import Download
from tokenbus_worker.scores import Scores
from tokenbus_worker.slots import Sequence


@dataclass
class Flight:
    number: int
    sequences: list[Sequence]  # those that get a token
    positions: Ints  # of those tokens
    tokens: Download
    scores: tuple[list[Sequence], Scores] | None = None
    prompt_scores: list[tuple[Sequence, Scores]] = field(default_factory=list)

    def done(self) -> bool:
        return self.tokens.done()

    def land(self) -> StepResult:
        result = StepResult(number=self.number, sequences=[], tokens=[], stopped=[])
        for index, (sequence, token) in enumerate(zip(self.sequences, self.tokens.wait(), strict=True)):
            if sequence.stopped:
                continue  # this step was launched before the host saw its stop token
            if (guide := sequence.grammar) and guide.failed_at == self.positions[index]:
                sequence.stopped, result.failures[sequence.id] = True, guide.failure
                continue
            result.sequences.append(sequence.id)
            result.tokens.append(token)
            if token in sequence.stop_tokens:
                sequence.stopped = True
                result.stopped.append(sequence.id)
        if self.scores:
            scores = dict(zip((each.id for each in self.scores[0]), self.scores[1].wait(), strict=True))
            result.scores.update({row: scores[each] for row, each in enumerate(result.sequences) if each in scores})
        for sequence, scores in self.prompt_scores:
            result.prompt_scores.setdefault(sequence.id, []).extend(scores.wait())
        return result
