"""The messages of `tokenbus reset-cache` and `tokenbus profile`, and their answers."""

from typing import Literal

from tokenbus_common.protocol.records import Record


class ResetCache(Record):
    """From an operator, who gets a CacheReset."""

    type: Literal["reset_cache"] = "reset_cache"


class CacheReset(Record):
    type: Literal["cache_reset"] = "cache_reset"
    num_blocks: int  # that the prefix cache has forgotten


class Profile(Record):
    """From an operator, who gets the trace in parts."""

    type: Literal["profile"] = "profile"
    steps: int
    seconds: float  # after which the trace ends with the steps that it has


class CancelProfile(Record):
    type: Literal["cancel_profile"] = "cancel_profile"


class TracePart(Record):
    type: Literal["trace_part"] = "trace_part"
    steps: int = 0
    gzipped: bytes = b""  # a Chrome trace of those steps
    last: bool
    failure: str | None = None
