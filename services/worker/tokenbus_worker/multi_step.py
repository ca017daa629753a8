"""A multi-step: several decode steps for one `Step` message, which are answered with one `StepResult`."""

from collections import Counter

from tokenbus_common.protocol.steps import Step, StepResult


class MultiStep:
    """Run `next_step` and `add` its result, for as long as `add` says. The multi-step may be cut short after any."""

    def __init__(self, step: Step) -> None:
        self.next_step = step
        self._max_steps = step.max_steps
        self._results: list[StepResult] = []
        # The first step makes all the changes, so the later ones have only the batch. `add` counts its lookahead down.
        self._later_step = Step(
            number=step.number,
            removed_ids=[],
            new_sequences=[],
            new_block_owners=[],
            new_blocks=[],
            sequence_ids=step.sequence_ids,
            num_scheduled_tokens=step.num_scheduled_tokens,
            num_lookahead_tokens=step.num_lookahead_tokens,
        )

    def add(self, result: StepResult) -> bool:
        """Take a step's result. Returns whether a further step may run."""
        self._results.append(result)
        self.next_step = self._later_step
        if len(self._results) == self._max_steps or result.stopped_ids:
            return False
        num_lookahead_tokens = self._later_step.num_lookahead_tokens
        if len(set(result.sequence_ids)) < len(num_lookahead_tokens):
            return False  # A sequence has failed, or had stopped before this multi-step.
        for sequence_id in result.sequence_ids:
            num_lookahead_tokens[sequence_id] -= 1
        return min(num_lookahead_tokens.values()) >= 0

    def merged_result(self) -> StepResult:
        sequence_ids: list[int] = []
        token_ids: list[int] = []
        logprobs = {}
        num_draft_tokens: Counter[int] = Counter()
        for result in self._results:
            for row, row_logprobs in result.logprobs.items():
                logprobs[len(token_ids) + row] = row_logprobs
            sequence_ids += result.sequence_ids
            token_ids += result.token_ids
            num_draft_tokens.update(result.num_draft_tokens)
        last = self._results[-1]  # No other step can have ended a sequence.
        return StepResult(
            number=last.number,
            sequence_ids=sequence_ids,
            token_ids=token_ids,
            stopped_ids=last.stopped_ids,
            logprobs=logprobs,
            num_steps=len(self._results),
            num_draft_tokens=num_draft_tokens,
            failures=last.failures,
        )
