"""How long one sequence's drafts are, going by how well its earlier ones have done."""

from dataclasses import dataclass

INITIAL_DRAFT_LEN = 4
MAX_BACKOFF_STEPS = 64


@dataclass
class DraftLength:
    draft_len: int = INITIAL_DRAFT_LEN
    num_misses: int = 0  # consecutive drafts of which no token was accepted
    backoff_steps: int = 0  # steps to sit out before the next draft

    def take(self, limit: int) -> int:
        """The most draft tokens for this step. A sequence that is backing off gets none, and counts the step off."""
        if self.backoff_steps:
            self.backoff_steps -= 1
            return 0
        return min(limit, self.draft_len)

    def adapt(self, num_drafted: int, num_accepted: int) -> None:
        """Lengthen drafts that are accepted whole, shorten others, and back off exponentially after misses."""
        if num_accepted == num_drafted:
            self.draft_len = max(self.draft_len, 2 * num_drafted)
        else:
            self.draft_len = max(num_accepted + 1, self.draft_len // 2)
        if num_accepted:
            self.num_misses = 0
            self.backoff_steps = 0
        else:
            self.num_misses += 1
            self.backoff_steps = min(MAX_BACKOFF_STEPS, 2 ** (self.num_misses - 1) - 1)
