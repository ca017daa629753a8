"""A multi-step: several decode steps for one `Step` message, which are answered with one `StepResult`."""

from tokenbus_common.protocol.steps import Step, StepResult


class MultiStep:
    """Run `next_step`, add its rows to `result`, and call `advance`. It may be cut short after any step."""

    def __init__(self, step: Step) -> None:
        self.next_step = step
        self.result = StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[])
        self._max_steps = step.max_steps
        self._num_steps = 0
        self._num_rows = 0
        # The first step makes all the changes, so the later ones have only the batch. Its lookahead is counted down.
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

    def advance(self) -> bool:
        """Count the step that has just run. Returns whether a further one may."""
        sampled_ids = self.result.sequence_ids[self._num_rows :]
        self._num_rows += len(sampled_ids)
        self._num_steps += 1
        self.next_step = self._later_step
        if self._num_steps == self._max_steps or self.result.stopped_ids:
            return False
        num_lookahead_tokens = self._later_step.num_lookahead_tokens
        if len(set(sampled_ids)) < len(num_lookahead_tokens):
            return False  # A sequence has failed, or had stopped before this multi-step.
        for sequence_id in sampled_ids:
            num_lookahead_tokens[sequence_id] -= 1
        return min(num_lookahead_tokens.values()) >= 0

    def final_result(self) -> StepResult:
        return self.result.model_copy(update={"num_steps": self._num_steps})
