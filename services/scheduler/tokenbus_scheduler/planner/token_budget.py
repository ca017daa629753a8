"""The most tokens in a group's step, which start low after its worker ran out of memory."""

from tokenbus_common.protocol.control import Capacity

DOUBLING_SECONDS = 30.0


class TokenBudget:
    def __init__(self, capacity: Capacity) -> None:
        self.num_tokens = min(capacity.initial_batch_tokens, capacity.max_batch_tokens)
        self._max_tokens = capacity.max_batch_tokens
        self._doubling_time: float | None = None

    def update(self, now: float) -> None:
        """Called for every step. Memory may have been short only for a while, so the budget doubles at intervals."""
        if self.num_tokens == self._max_tokens:
            return
        if self._doubling_time is None:
            self._doubling_time = now + DOUBLING_SECONDS
        elif now >= self._doubling_time:
            self.num_tokens = min(2 * self.num_tokens, self._max_tokens)
            self._doubling_time = now + DOUBLING_SECONDS
