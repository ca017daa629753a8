"""The messages that take a reply from the scheduler through a detokenizer to the gateway.

Those that go out at every step are columns: lists of equal length, with one entry for each token.
"""

from typing import Literal, NamedTuple

from tokenbus_common.protocol.records import Reading, Record, Route, Score
from tokenbus_common.protocol.request import FinishReason, Sampling


class Open(Record):
    """Sent just ahead of an attempt's first token."""

    type: Literal["open"] = "open"
    route: Route
    output: list[int]
    sampling: Sampling
    cached_tokens: int
    reading: Reading = Reading()
    echo: list[int] = []  # the prompt, if it is to come back
    prompt_scores: list[Score] = []  # of all its tokens but the first


class Tokens(Record):
    type: Literal["tokens"] = "tokens"
    attempts: list[int]
    tokens: list[int]
    ends: dict[int, FinishReason]  # attempts whose last token is here
    scores: dict[int, Score] = {}  # by row


class Close(Record):
    """The attempt has ended with no last token."""

    type: Literal["close"] = "close"
    attempt: int


class Answer(Record):
    """The whole of a reply that is not generated."""

    type: Literal["answer"] = "answer"
    attempt: int
    tokens: list[int] = []
    text: str = ""
    vector: list[float] = []


class End(Record):
    reason: FinishReason
    cached_tokens: int
    at_stop_string: bool = False


class Candidate(NamedTuple):
    id: int
    bytes: bytes
    special: bool
    logprob: float | None  # None for a prompt's first token


class TokenDetail(Record):
    """The chosen token, then the likeliest in its place. Records in place of columns would take 20 times as long."""

    ids: list[int]
    spellings: list[bytes]
    specials: list[bool]
    logprobs: list[float | None]

    @property
    def chosen(self) -> Candidate:
        return Candidate(self.ids[0], self.spellings[0], self.specials[0], self.logprobs[0])

    @property
    def top(self) -> list[Candidate]:
        return list(map(Candidate, self.ids, self.spellings, self.specials, self.logprobs))[1:]


class CallPart(Record):
    """A call's first part has its id and name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class Extra(Record):
    """What a token brings besides its text."""

    reasoning: str = ""
    calls: list[CallPart] = []
    logprobs: list[TokenDetail] = []
    echo: str = ""
    prompt_logprobs: list[TokenDetail] = []


class Output(Record):
    type: Literal["output"] = "output"
    attempts: list[int]
    tokens: list[int]
    texts: list[str]
    ends: dict[int, End]
    extras: dict[int, Extra] = {}  # by row
