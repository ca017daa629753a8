"""How far one sequence has come in its grammar, for structured outputs and tool calls."""

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from tokenbus_common.errors import MAX_CAUSE_CHARS


class GrammarState:
    """The matcher consumes accepted tokens only, and a copy of it walks through a draft.

    llguidance's `rollback` is not used. It refuses some grammars, and keeps a cached bitmask that may be stale by then.
    """

    def __init__(self, matcher: LLMatcher, vocab_size: int, position: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size  # the matcher's, which may exceed the model's
        self._draft: list[int] = []
        self._matcher_after_draft: LLMatcher | None = None
        self.position = position  # of the first token that the matcher has not consumed
        self.failed_position: int | None = None  # of the first token for which there was no valid bitmask
        self.error_message = ""

    def advance(self, token_ids: list[int]) -> None:
        """Consume accepted tokens. That settles the draft, if there is one."""
        self.position += len(token_ids)
        if self._matcher_after_draft and token_ids[:-1] == self._draft:
            self._matcher = self._matcher_after_draft  # It keeps the lexer states that the draft's bitmasks built.
            token_ids = token_ids[-1:]
        self._matcher.consume_tokens(token_ids)
        self._draft = []
        self._matcher_after_draft = None
        if self.failed_position is not None and self.failed_position >= self.position:
            self.failed_position = None  # The failure came after a draft token that was rejected.

    def set_draft(self, draft: list[int]) -> list[int]:
        """Returns as much of the draft as the grammar allows. The next bitmasks cover that part."""
        # A matcher never leaves its error state, which even a validation may bring about.
        num_valid = self._matcher.deep_copy().validate_tokens(draft)
        self._draft = draft[:num_valid]
        return self._draft

    def compute_bitmasks(self) -> list[bytes]:
        """The tokens that may come next, and then those that may follow each draft token, as a bit for each token."""
        bitmasks = [self._compute_bitmask(self._matcher, self.position)]
        if self._draft:
            matcher = self._matcher.deep_copy()
            for position, token_id in enumerate(self._draft, start=self.position + 1):
                matcher.consume_token(token_id)
                bitmasks.append(self._compute_bitmask(matcher, position))
            self._matcher_after_draft = matcher
        return bitmasks

    @staticmethod
    def compute_next_bitmasks(states: list["GrammarState"], executor: LLExecutor) -> NDArray[np.uint8]:
        """A row for every state, with the tokens that may come next. The executor's threads share the rows."""
        bitmasks = allocate_token_bitmask(len(states), states[0]._vocab_size)
        fill_next_token_bitmask_par(executor, [(state._matcher, row) for row, state in enumerate(states)], bitmasks)
        for state in states:
            state._note_failure(state._matcher, state.position)
        return bitmasks.view(np.uint8)

    def _compute_bitmask(self, matcher: LLMatcher, position: int) -> bytes:
        bitmask = matcher.compute_bitmask()
        self._note_failure(matcher, position)
        return bitmask

    def _note_failure(self, matcher: LLMatcher, position: int) -> None:
        if matcher.is_error() and self.failed_position is None:
            self.failed_position = position
            self.error_message = f"the grammar cannot go on: {matcher.get_error()[:MAX_CAUSE_CHARS]}"
