"""Splits a step's sampled tokens into one message for each detokenizer."""

from tokenbus_common.protocol.codec import Outbox
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.request import FinishReason
from tokenbus_common.protocol.steps import StepResult


class OutputRouter:
    """The caller fills the columns, by the result's rows. A row that gets no detokenizer is dropped."""

    def __init__(self, result: StepResult) -> None:
        self._result = result
        self.detokenizers = [""] * len(result.token_ids)
        self.attempts = [0] * len(result.token_ids)
        self.finish_reasons: dict[int, FinishReason] = {}  # By row.

    def messages(self) -> Outbox:
        detokenizers = self.detokenizers
        if not detokenizers:
            return []
        first = detokenizers[0]
        if first and detokenizers.count(first) == len(detokenizers):
            return [(first, self._all_rows())]
        receivers = filter(None, dict.fromkeys(detokenizers))
        return [(receiver, self._rows_for(receiver)) for receiver in receivers]

    def _all_rows(self) -> Tokens:
        """The usual case, in which the result's columns can be passed on as they are."""
        return Tokens(
            attempts=self.attempts,
            token_ids=self._result.token_ids,
            finish_reasons={self.attempts[row]: reason for row, reason in self.finish_reasons.items()},
            logprobs=self._result.logprobs,
        )

    def _rows_for(self, receiver: str) -> Tokens:
        attempts = self.attempts
        token_ids = self._result.token_ids
        rows = [row for row, detokenizer in enumerate(self.detokenizers) if detokenizer == receiver]

        finish_reasons = {}
        for row, reason in self.finish_reasons.items():
            if self.detokenizers[row] == receiver:
                finish_reasons[attempts[row]] = reason

        logprobs = {}
        if all_logprobs := self._result.logprobs:
            logprobs = {new_row: all_logprobs[row] for new_row, row in enumerate(rows) if row in all_logprobs}

        return Tokens(
            attempts=[attempts[row] for row in rows],
            token_ids=[token_ids[row] for row in rows],
            finish_reasons=finish_reasons,
            logprobs=logprobs,
        )
