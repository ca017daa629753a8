"""A step's tokens, sorted by the detokenizer that each goes to."""

from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.request import FinishReason
from tokenbus_common.protocol.steps import StepResult


class OutputRouter:
    """Its columns follow the result's rows. A row that gets no receiver is dropped."""

    def __init__(self, result: StepResult) -> None:
        self._result = result
        self.receivers = [""] * len(result.token_ids)
        self.attempts = [0] * len(result.token_ids)
        self.ends: dict[int, FinishReason] = {}  # by row

    def mail(self) -> Outbox:
        receivers = self.receivers
        if receivers and receivers[0] and receivers.count(receivers[0]) == len(receivers):
            ends = {self.attempts[row]: reason for row, reason in self.ends.items()}
            whole = Tokens(
                attempts=self.attempts,
                token_ids=self._result.token_ids,
                finish_reasons=ends,
                logprobs=self._result.logprobs,
            )
            return [(receivers[0], whole)]
        return [(receiver, self._part(receiver)) for receiver in dict.fromkeys(receivers) if receiver]

    def _part(self, receiver: str) -> Tokens:
        rows = [row for row, each in enumerate(self.receivers) if each == receiver]
        attempts, tokens, scores = self.attempts, self._result.token_ids, self._result.logprobs
        return Tokens(
            attempts=[attempts[row] for row in rows],
            token_ids=[tokens[row] for row in rows],
            finish_reasons={
                attempts[row]: reason for row, reason in self.ends.items() if self.receivers[row] == receiver
            },
            logprobs={index: scores[row] for index, row in enumerate(rows) if row in scores} if scores else {},
        )
