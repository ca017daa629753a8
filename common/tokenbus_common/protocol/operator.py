"""The messages of `tokenbus reset-cache` and `tokenbus profile`, and their answers."""

from typing import Literal

from tokenbus_common.protocol.records import Record


class ResetCache(Record):
    """Operator to scheduler: empty the prefix cache of every group."""

    type: Literal["reset_cache"] = "reset_cache"
    unix_time: int = 0  # It becomes the cache's epoch, so resets keep their order across the lives of schedulers.


class CacheReset(Record):
    """Scheduler to operator: the prefix cache is empty."""

    type: Literal["cache_reset"] = "cache_reset"
    num_blocks: int  # the cached blocks that were dropped


class Profile(Record):
    """Operator to worker: record a torch trace of the next steps."""

    type: Literal["profile"] = "profile"
    steps: int
    seconds: float  # the timeout, after which the trace ends with the steps recorded so far


class CancelProfile(Record):
    """Operator to worker: stop recording, and send nothing more."""

    type: Literal["cancel_profile"] = "cancel_profile"


class TracePart(Record):
    """Worker to operator: the trace of some steps."""

    type: Literal["trace_part"] = "trace_part"
    steps: int = 0
    gzipped: bytes = b""  # in Chrome's trace format
    last: bool
    failure: str | None = None
