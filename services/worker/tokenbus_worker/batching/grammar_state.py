"""How far one sequence has come in its grammar, for structured outputs."""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

MAX_ERROR_CHARS = 500


class GrammarState:
    def __init__(self, matcher: LLMatcher, position: int) -> None:
        self._matcher = matcher
        self.position = position  # of the first token that the matcher has not consumed
        self.failed_position: int | None = None  # of the first token for which the matcher had no valid bitmask

    @property
    def error_message(self) -> str:
        return f"the grammar cannot go on: {self._matcher.get_error()[:MAX_ERROR_CHARS]}"

    def advance(self, token_ids: list[int]) -> NDArray[np.uint8]:
        """Consume the tokens. Returns a bitmask over the vocabulary, set for the tokens that may come next."""
        self._matcher.consume_tokens(token_ids)
        self.position += len(token_ids)
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error() and self.failed_position is None:
            self.failed_position = self.position
        return bitmask
