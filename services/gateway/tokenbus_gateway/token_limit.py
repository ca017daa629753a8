"""A tenant's limit on tokens a minute, and what each of its requests is charged."""

import math

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.codec import encode
from tokenbus_common.protocol.request import DEFAULT_COMPLETION_TOKENS, InferenceRequest

SECONDS_PER_MINUTE = 60
BYTES_PER_TOKEN = 4  # to estimate a prompt that has not been tokenized yet
OPEN_ENDED_REPLY_TOKENS = 1024  # the estimate for a chat with no max_tokens
RESUMED_STREAM_MINUTES = 3  # A reply that began elsewhere gets more room, but any client can claim to have one.
MAX_MINUTES_AFTER_LOWERING = 2  # What was used under a higher limit counts for at most this long under a lower one.


class TokenBucket:
    """A leaky bucket, which drains by the limit every minute.

    A request is admitted whenever the bucket is below the limit, and may overfill it. So the largest request waits no
    longer than the smallest, and the tenant's later requests wait for the excess to drain.
    """

    def __init__(self, tokens_per_minute: int, now: float) -> None:
        self.tokens_per_minute = tokens_per_minute
        self._level = 0.0
        self._drain_time = now

    def set_limit(self, tokens_per_minute: int, now: float) -> None:
        self._drain(now)
        if tokens_per_minute < self.tokens_per_minute:
            self._level = min(self._level, MAX_MINUTES_AFTER_LOWERING * tokens_per_minute)
        self.tokens_per_minute = tokens_per_minute

    def check(self, now: float, is_resumed: bool) -> None:
        self._drain(now)
        excess = self._level - self.tokens_per_minute * (RESUMED_STREAM_MINUTES if is_resumed else 1)
        if excess >= 0:
            seconds = math.floor(excess * SECONDS_PER_MINUTE / self.tokens_per_minute) + 1
            cause = f"the limit of {self.tokens_per_minute} tokens a minute is reached; try again in {seconds} s"
            raise RequestError(cause, "overloaded", retry_after=seconds)

    def add(self, num_tokens: int, now: float) -> None:
        self._drain(now)
        self._level += num_tokens

    def refund(self, num_tokens: int) -> None:
        self._level = max(0.0, self._level - num_tokens)

    def _drain(self, now: float) -> None:
        if now > self._drain_time:
            num_drained = (now - self._drain_time) * self.tokens_per_minute / SECONDS_PER_MINUTE
            self._level = max(0.0, self._level - num_drained)
            self._drain_time = now


class TokenCharge:
    """One request's tokens in a bucket: an estimate from the start, and in the end exactly those that it used."""

    def __init__(self, bucket: TokenBucket, inputs: InferenceRequest, now: float) -> None:
        self._bucket = bucket
        self._num_prompt_tokens = 0
        self._num_reply_tokens = 0
        # An estimate of more than the limit would hold the tenant up for minutes over tokens that may never come.
        self._num_reserved_reply_tokens = min(_estimate_reply(inputs), bucket.tokens_per_minute)
        num_estimated = _estimate_prompt(inputs) + self._num_reserved_reply_tokens
        self._num_charged = min(num_estimated, bucket.tokens_per_minute)
        bucket.add(self._num_charged, now)

    def count_prompt(self, num_tokens: int, now: float) -> None:
        self._num_prompt_tokens = num_tokens
        self._update(now)

    def count_reply_token(self, now: float) -> None:
        self._num_reply_tokens += 1
        if self._num_reply_tokens > self._num_reserved_reply_tokens:
            self._update(now)

    def settle(self) -> None:
        self._bucket.refund(self._num_charged - self._num_prompt_tokens - self._num_reply_tokens)

    def _update(self, now: float) -> None:
        num_tokens = self._num_prompt_tokens + max(self._num_reply_tokens, self._num_reserved_reply_tokens)
        if num_tokens > self._num_charged:
            self._bucket.add(num_tokens - self._num_charged, now)
        else:
            self._bucket.refund(self._num_charged - num_tokens)
        self._num_charged = num_tokens


def _estimate_prompt(inputs: InferenceRequest) -> int:
    if isinstance(inputs.prompt, list):
        return len(inputs.prompt)
    num_bytes = len(encode(inputs.chat)) if inputs.chat else len((inputs.prompt or "").encode())
    return num_bytes // BYTES_PER_TOKEN


def _estimate_reply(inputs: InferenceRequest) -> int:
    if inputs.task != "generate":
        return 0
    max_tokens = inputs.sampling.max_tokens
    if max_tokens is None:
        max_tokens = OPEN_ENDED_REPLY_TOKENS if inputs.chat else DEFAULT_COMPLETION_TOKENS
    return max(0, max_tokens - len(inputs.output))
