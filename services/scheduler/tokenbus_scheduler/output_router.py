"""A step's tokens, sorted by the detokenizer that each goes to."""

from tokenbus_common.protocol.codec import Mail
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.request import FinishReason
from tokenbus_common.protocol.steps import StepResult


class Batches:
    """Its columns follow the result's rows. A row that gets no receiver is dropped."""

    def __init__(self, result: StepResult) -> None:
        self._result = result
        self.receivers = [""] * len(result.tokens)
        self.attempts = [0] * len(result.tokens)
        self.ends: dict[int, FinishReason] = {}  # by row

    def mail(self) -> Mail:
        receivers = self.receivers
        if receivers and receivers[0] and receivers.count(receivers[0]) == len(receivers):
            ends = {self.attempts[row]: reason for row, reason in self.ends.items()}
            whole = Tokens(attempts=self.attempts, tokens=self._result.tokens, ends=ends, scores=self._result.scores)
            return [(receivers[0], whole)]
        return [(receiver, self._part(receiver)) for receiver in dict.fromkeys(receivers) if receiver]

    def _part(self, receiver: str) -> Tokens:
        rows = [row for row, each in enumerate(self.receivers) if each == receiver]
        attempts, tokens, scores = self.attempts, self._result.tokens, self._result.scores
        return Tokens(
            attempts=[attempts[row] for row in rows],
            tokens=[tokens[row] for row in rows],
            ends={attempts[row]: reason for row, reason in self.ends.items() if self.receivers[row] == receiver},
            scores={index: scores[row] for index, row in enumerate(rows) if row in scores} if scores else {},
        )
