"""One sequence's way through its grammar."""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray


class GrammarState:
    def __init__(self, matcher: LLMatcher, position: int) -> None:
        self.position = position  # of the first token that it has not seen
        self.failed_at: int | None = None  # the position of the first token that it could not vouch for
        self._matcher = matcher

    @property
    def failure(self) -> str:
        return f"the grammar cannot go on: {self._matcher.get_error()[:500]}"

    def allowed_after(self, tokens: list[int]) -> NDArray[np.uint8]:
        """A bit for each token, set where it may come next."""
        self._matcher.consume_tokens(tokens)
        self.position += len(tokens)
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error() and self.failed_at is None:
            self.failed_at = self.position
        return allowed
