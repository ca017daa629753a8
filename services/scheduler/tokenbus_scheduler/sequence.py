"""What the scheduler knows of one attempt at a request."""

from array import array
from hashlib import blake2b

from tokenbus_common.messages import BLOCK_TOKENS, Submit

ALONE_FROM = 2  # strikes. The first is free, since most workers die of other causes than a request.
ENDED_AT = 4


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Sequence:
    def __init__(self, submit: Submit, arrival: int, limit: int) -> None:
        self.route, self.sampling, self.patience = submit.route, submit.sampling, submit.patience
        self.stop_tokens = submit.stop_tokens
        self.attempt = submit.route.attempt
        self.arrival = arrival
        self.tokens = submit.prompt + submit.output
        self.prompt_length = len(submit.prompt)
        self.limit = limit  # the length at which it ends
        self.cached_tokens: int | None = None  # of its prompt, when it first joined a group
        self.opened = False  # its detokenizer knows it
        self.strikes = 0  # steps with it that were lost since its last token
        self.arithmetic: str | None = None  # of the group that gave its last token
        self._keys: list[bytes] = []

        # Its place in a group; each join sets these anew.
        self.id = -1
        self.table: list[int] = []
        self.computed = 0  # tokens in steps that were sent, so up to two more than it has yet
        self.named = 0  # blocks of the table that were offered to the cache
        self.pending_cost = (0, 0)  # the blocks and tokens that its group expects it to take on joining

    @property
    def suspect(self) -> bool:
        return self.strikes >= ALONE_FROM

    @property
    def need(self) -> int:
        """The length that a group must be able to hold. With no max_tokens, it moves on when it outgrows a group."""
        return self.limit if self.sampling.max_tokens else len(self.tokens) + 1

    def keys(self, tokens: int) -> list[bytes]:
        """A key for each full block among the first `tokens`. It stands for the block and all before it."""
        count = tokens // BLOCK_TOKENS
        for index in range(len(self._keys), count):
            contents = array("i", self.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]).tobytes()
            self._keys.append(blake2b((self._keys[-1] if index else b"") + contents, digest_size=20).digest())
        return self._keys[:count]
